"""Ollama reads our Modelfiles, and gives the model the prompts that training did."""

import pytest

import pymlxc as mlx
from support import adapted, gguf_files, ollama

pytestmark = ollama.needed
TURNS = (["a "], ["\n a", " b\t", 'c""" {{ .System }} é'], list("abcde"))
SYSTEMS = ['Say "{{ .Prompt }}"\n\tand \\n "stop"', 'a"""\nFROM other\n\x07\u00a0é']


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("home")) as started:
        yield started


def create(server, model, out, **options):
    result = mlx.quantize_model_pack_to_gguf(
        model_path=model, output_path=out, format="f16", **options
    )
    server.create(result.modelfile_path)


@pytest.mark.parametrize("name", adapted.TEMPLATES)
def test_the_prompt_is_the_chat_templates(server, tmp_path, name):
    model = adapted.with_template(tmp_path / "model", adapted.TEMPLATES[name])
    default = {"trimming": SYSTEMS[0], "default system": SYSTEMS[1]}.get(name, "")
    create(server, model, tmp_path / 'a "b" {{', system=default)
    tokenizer = mlx.load_tokenizer(model)
    for turns in TURNS:
        for system in ["", " Be brief. "][: 1 if name == "no system" else 2]:
            expected = tokenizer.render_chat(adapted.chat(system or default, turns))
            assert server.prompt(adapted.chat(system, turns)) == expected
    if name == "no system":
        assert server.prompt(adapted.chat("s", ["u"])) == "user=s\n\nu<|im_end|>assistant="


@pytest.mark.parametrize("case", ["own chat format", "BOS"])
def test_it_reads_as_many_tokens_as_we_do_and_replies_alike(server, tmp_path, case):
    if case == "BOS":
        base, adapter = gguf_files.make_model(tmp_path / "m", *gguf_files.CASES["mistral"]), ""
    else:
        base, adapter = adapted.make(tmp_path, case)
    create(server, base, tmp_path / "out", adapter_path=adapter)
    model, chat = mlx.load_model(base, adapter_path=adapter), adapted.chat("", ["the bat"])
    first, *_ = model.chat_stream(chat, max_tokens=1)
    reply = server.chat(chat, {"num_predict": 1}, logprobs=True)
    assert reply["prompt_eval_count"] == model.metrics().prompt_tokens
    assert reply["message"]["content"] == first.text
    stops = server.ask("api/show", model="tuned")["parameters"]
    assert ("<end_of_turn>" if case == "BOS" else "<|im_end|>") in stops
