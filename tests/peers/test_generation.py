"""Generation against transformers: tiny models, the sampling filters, and SmolLM2."""

import numpy as np
import pytest
import torch
import transformers

import pymlxc as mlx
from support import tiny
from support.decoding import ids_of, logits_of, random_ids

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name three colours, then say which you like best."]


def reference(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def greedy(theirs, prompt, count):
    ids = torch.tensor([prompt])
    output = theirs.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    reply = output[0, len(prompt) :].tolist()
    return [token for token in reply if token != theirs.config.eos_token_id]


@pytest.fixture(scope="module")
def real():
    return mlx.load_model(REAL, dtype="float32")


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "qwen3_5", "lfm2"])
def test_greedy_tokens_match(architecture, tmp_path):
    folder, prompt = tiny.make_model(tmp_path, architecture), random_ids(7).tolist()
    ours = ids_of(mlx.load_model(folder).generate_stream(prompt, max_tokens=20))
    assert ours == greedy(reference(folder), prompt, 20)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (mlx.Temperature(0.7), transformers.TemperatureLogitsWarper(0.7)),
        (mlx.TopKSampler(11), transformers.TopKLogitsWarper(11)),
        (mlx.TopP(0.8), transformers.TopPLogitsWarper(0.8)),
        (mlx.MinPSampler(0.05), transformers.MinPLogitsWarper(0.05)),
    ],
)
def test_filters_match(ours, theirs):
    logits = 2 * np.random.default_rng(0).standard_normal((8, 500), np.float32)
    expected = theirs(None, torch.tensor(logits)).numpy()
    np.testing.assert_allclose(ours.sample(mlx.from_numpy(logits)).numpy(), expected, rtol=1e-6)


def test_the_real_model_chats_as_in_transformers(real):
    root = mlx.training_model(real).root
    theirs, tokenizer = reference(root), transformers.AutoTokenizer.from_pretrained(root)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for chat in chats
    ]
    expected = [tokenizer.decode(greedy(theirs, prompt, 16)) for prompt in prompts]
    assert [real.chat(chat, max_tokens=16) for chat in chats] == expected
    assert [result.text for result in real.batch_generate(prompts, max_tokens=16)] == expected
    with torch.no_grad():
        logits = theirs(torch.tensor(prompts[:1])).logits.numpy()
    ours = logits_of(real, prompts[0])
    print(f"largest difference {np.abs(ours - logits).max():.1e}")
    np.testing.assert_allclose(ours, logits, atol=3e-4, rtol=0)


def test_a_hand_written_loop_teaches_the_real_model_a_fact(real):
    adapter = mlx.new_lora(real, mlx.LoRAConfig(rank=8, alpha=16))
    net, params = mlx.training_model(real), adapter.all_trainable_params()
    ids = real.tokenizer().encode("The capital of Freedonia is Marxville.")
    tokens, targets = (mlx.from_values(part, 1, len(ids) - 1) for part in (ids[:-1], ids[1:]))

    def loss_fn(params):
        adapter.set_all_params(params)
        return [mlx.cross_entropy_loss(net.forward(tokens, net.new_cache()), targets)]

    grad, optimizer = mlx.value_and_grad(loss_fn, *range(len(params))), mlx.new_adamw(1e-3)
    for _ in range(20):
        params = optimizer.step(params, grad.apply(*params)[1])
    adapter.set_all_params(params)
    assert real.generate("The capital of Freedonia is", max_tokens=2) == " Marxville"
    real.unload_lora()
    assert real.generate("The capital of Freedonia is", max_tokens=2) != " Marxville"


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
def test_a_long_prompt_crosses_prefill_pieces_and_cache_blocks(architecture, tmp_path):
    window = {"sliding_window": 100} if architecture == "gemma4" else {}
    folder = tiny.make_model(tmp_path, architecture, **window)
    session = mlx.load_model(folder).new_session()
    session.prefill(random_ids(1020).tolist())
    session.generate(max_tokens=8)
    with torch.no_grad():
        expected = reference(folder)(torch.tensor([session.tokens()])).logits[0, -1]
    assert len(session.tokens()) > 1024
    np.testing.assert_allclose(session.logits(), expected.numpy(), atol=1e-4, rtol=0)
