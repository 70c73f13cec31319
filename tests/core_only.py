"""Train, save, fuse and generate on token ids. CI runs this where no extra is installed."""

import sys
import tempfile
from pathlib import Path

import pymlxc as mlx
from support import tiny

OPTIONAL = {"tokenizers", "jinja2", "huggingface_hub", "gguf", "torch", "mlx", "mlx_lm"}
SEQUENCE = list(range(10, 22))


def main(folder):
    base = tiny.make_model(folder / "base", tokenizer=False)
    lora = mlx.LoRAConfig(target_keys=["v_proj", "up_proj", "down_proj"])
    config = mlx.SFTConfig(lora=lora, learning_rate=5e-3, epochs=40, save_path=folder / "adapter")
    with mlx.load_model(base) as model:
        losses = model.train_sft([{"input_ids": SEQUENCE}], config, progress=True).losses
    assert losses[-1] < losses[0] / 4, losses

    mlx.fuse_lora_into_model_pack(mlx.FuseLoRAOptions(base, folder / "adapter", folder / "fused"))
    with mlx.load_model(folder / "fused") as fused:
        continued = [token.id for token in fused.generate_stream(SEQUENCE[:4], max_tokens=8)]
    assert continued == SEQUENCE[4:], continued
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        first, *_, last = main(Path(scratch))
    imported = OPTIONAL & set(sys.modules)
    assert not imported, imported
    print(f"Loss {first:.2f} -> {last:.2f} with {Path(mlx.__file__).parent}")
