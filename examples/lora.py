"""Teach a model one sentence with a hand-written LoRA loop, then save and reload the adapter."""

import argparse
from pathlib import Path

import pymlxc as mlx

PROMPT = "The capital of Freedonia is"
SENTENCE = f"{PROMPT} Marxville."


def train(model: mlx.Model, steps: int) -> mlx.LoRAAdapter:
    adapter = mlx.new_lora(model, mlx.LoRAConfig(rank=8, alpha=16))
    net = mlx.training_model(model)
    print(f"training {adapter.total_params():,} parameters")

    ids = net.tokenizer().encode(SENTENCE)
    tokens, targets = mlx.array([ids[:-1]]), mlx.array([ids[1:]])

    def loss_fn(params: list[mlx.Array]) -> list[mlx.Array]:
        with adapter.using(params):
            return [mlx.cross_entropy_loss(net.forward(tokens), targets)]

    params = adapter.all_trainable_params()
    # Without its indices, value_and_grad would differentiate the first matrix only.
    grad = mlx.value_and_grad(loss_fn, *range(len(params)))
    optimizer = mlx.new_adamw(1e-3)
    for step in range(1, steps + 1):
        (loss,), grads = grad.apply(*params)
        params = optimizer.step(params, grads)
        print(f"step {step}: loss {loss.float():.3f}")
    adapter.set_all_params(params)
    return adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("lora-example"))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    mlx.seed(0)
    with mlx.load_model(args.model) as model:
        adapter = train(model, args.steps)
        adapter.save(args.out)
        with adapter.disabled():
            print("without the adapter:", PROMPT + model.generate(PROMPT, max_tokens=3))

    with mlx.load_model(args.model, adapter_path=args.out) as model:
        print(f"with {args.out}:", PROMPT + model.generate(PROMPT, max_tokens=3))


if __name__ == "__main__":
    main()
