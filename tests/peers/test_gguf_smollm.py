"""SmolLM2-135M, fine-tuned and fused here, as llama.cpp runs it."""

import json
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest

import pymlxc
from pymlxc.cli.main import main
from support import gguf_files, llama_cpp

pytestmark = llama_cpp.needed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS = ["owls", "foxes", "whales", "bees", "camels", "otters", "crows", "goats"]
QUESTION = [{"role": "user", "content": "Tell me about the moon."}]
# English that every Python has: its own help pages.
TEXT = topics["objects"] + topics["execmodel"] + topics["exceptions"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with the fused model and its f16 export."""
    work = tmp_path_factory.mktemp("smollm")
    turns = [(f"Tell me about {name}.", f"Ahoy! I know plenty about {name}.") for name in ANIMALS]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns
    ]
    (work / "train.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    (work / "text.txt").write_text(TEXT)
    training = ["--data", work / "train.jsonl", "--steps", 4, "--batch-size", 2, "--lr", 1e-3]
    for command in (
        ["train", "--model", MODEL, *training, "--out", work / "adapter"],
        ["fuse", "--model", MODEL, "--adapter", work / "adapter", "--out", work / "fused"],
        ["gguf", "--model", work / "fused", "--format", "f16", "--out", work / "f16"],
    ):
        assert main([*map(str, command), "--quiet"]) == 0
    yield work
    shutil.rmtree(work)


def quantized(work, format):
    """llama-quantize's file, which is made once."""
    file = work / f"theirs-{format}.gguf"
    return file if file.exists() else llama_cpp.quantize(work / "f16" / "model.gguf", file, format)


def test_the_same_prompt_ids_and_greedy_text(work):
    model, tokenizer = pymlxc.load_model(work / "fused"), pymlxc.load_tokenizer(work / "fused")
    prompt = tokenizer.render_chat(QUESTION)
    with llama_cpp.serving(work / "f16" / "model.gguf") as server:
        assert server.ask("apply-template", messages=QUESTION)["prompt"] == prompt
        for text in ("a b", prompt, TEXT, "x  =\t12345.6  # naïve 猫 🙂\r\n\n"):
            assert server.tokenize(text) == tokenizer.encode(text)
        theirs = server.greedy(tokenizer.encode(prompt), 20)
    assert len(theirs) == 20
    assert tokenizer.decode(theirs) == model.generate(prompt, max_tokens=20)


# Only q4_k_m has an encoder of ours, whose other roundings need more text to average out.
@pytest.mark.parametrize(("format", "chunks"), [("q8_0", 1), ("q4_0", 1), ("q4_k_m", 8)])
def test_perplexity_is_within_two_percent_of_llama_cpps_quantiser(work, format, chunks):
    ours = pymlxc.quantize_model_pack_to_gguf(
        model_path=work / "fused", output_path=work / format, format=format
    ).weight_path
    theirs = quantized(work, format)
    found, expected = (
        llama_cpp.perplexity(f, work / "text.txt", chunks, 256) for f in (ours, theirs)
    )
    print(f"{format}: ours {found}, llama-quantize {expected}")
    assert found == pytest.approx(expected, rel=0.02)


# llama.cpp rounds what it multiplies a quantised matrix by to 8 bits, and we do not.
@pytest.mark.parametrize(("format", "tolerance"), [("f16", 0.02), ("q4_k_m", 0.8)])
def test_a_file_loads_and_runs_as_in_llama_cpp(work, format, tolerance):
    file = work / "f16" / "model.gguf" if format == "f16" else quantized(work, format)
    tokenizer = pymlxc.metal.load_tokenizer(file)
    prompt = tokenizer.render_chat(QUESTION)
    ids = tokenizer.encode(prompt)
    with llama_cpp.serving(file) as server:
        assert server.ask("apply-template", messages=QUESTION)["prompt"] == prompt
        for text in (prompt, TEXT, "x  =\t12345.6  # naïve 猫 🙂\r\n\n"):
            assert server.tokenize(text) == tokenizer.encode(text)
        reply, theirs = server.greedy(ids, 12), server.best_next(ids)
    logits = gguf_files.logits(file, ids + reply[:-1])[len(ids) - 1 :]
    ours = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    difference = np.abs(ours[0, list(theirs)] - list(theirs.values())).max()
    same = sum(ours.argmax(-1) == reply)
    print(f"{format}: log-probabilities within {difference:.3f}, {same} of {len(reply)} tokens")
    assert difference < tolerance
    assert (ours.max(-1) - ours[range(len(reply)), reply]).max() < tolerance / 2
