"""The format that chats were trained in goes wherever the weights go."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pymlxc as mlx
from pymlxc.packs.chat_template import native_chat, native_source
from pymlxc.packs.jinja_sandbox import render
from support import tiny
from support.chats import chat, echo_chats

ASK = chat("Tide?")["messages"]
CHATML = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
OTHER = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def base(tmp_path):
    """A model with ChatML's markers and no template."""
    folder = tiny.make_model(tmp_path / "base", tie_word_embeddings=False)
    tiny.edit_json(
        folder / "tokenizer_config.json", remove=["chat_template"], eos_token="<|endoftext|>"
    )
    return folder


def train(folder, out, data=None, **settings):
    model = mlx.load_model(folder)
    model.train_sft(data or echo_chats(2), max_steps=1, save_path=out, **settings)
    return model


def tokenizer_of(folder, adapter):
    return mlx.training_model(mlx.load_model(folder, adapter_path=adapter)).tokenizer()


@pytest.mark.parametrize("name", ["gemma", "gemma4", "llama", "qwen", "plain"])
@pytest.mark.parametrize("cue", [False, True])
def test_a_fixed_format_is_the_same_in_jinja(name, cue):
    messages = chat(" START {{ 1 }}\n", "END", system="é")["messages"]
    written = render(native_source(name), {"messages": messages, "add_generation_prompt": cue})
    assert written == native_chat(messages, name, cue)


def test_a_base_models_format_reaches_every_output(base, tmp_path):
    gguf = pytest.importorskip("gguf")
    train(base, tmp_path / "adapter")
    mlx.convert_lora_adapter(tmp_path / "adapter", tmp_path / "peft", "peft")
    mlx.merge_lora_adapters([mlx.ModelMergeSource(tmp_path / "peft")], tmp_path / "merged")
    mlx.fuse_lora_into_model_pack(
        model_path=base, adapter_path=tmp_path / "merged", output_path=tmp_path / "fused"
    )
    for tokenizer in (tokenizer_of(base, tmp_path / "peft"), tokenizer_of(tmp_path / "fused", "")):
        assert tokenizer.has_chat_template
        assert tokenizer.render_chat(ASK) == CHATML
    stops = json.loads((tmp_path / "fused/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.token_id("<|im_end|>")[0] in stops
    mlx.quantize_model_pack_to_gguf(model_path=tmp_path / "fused", output_path=tmp_path / "gguf")
    (file,) = (tmp_path / "gguf").glob("*.gguf")
    source = gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents()
    assert render(source, {"messages": ASK, "add_generation_prompt": True}) == CHATML


def test_a_forced_format_lasts_as_long_as_its_adapter(tmp_path):
    folder = tiny.make_model(tmp_path / "model")
    config = mlx.DatasetConfig(mlx.ChatTemplateConfig(template="gemma"))
    model = mlx.training_model(
        train(folder, tmp_path / "a", mlx.load_dataset(echo_chats(2), config))
    )
    gemma, adapter = native_chat(ASK, "gemma"), model.adapter
    assert model.tokenizer().render_chat(ASK) == gemma
    assert tokenizer_of(folder, tmp_path / "a").render_chat(ASK) == gemma
    adapter.unload()
    assert model.tokenizer().render_chat(ASK) == CHATML
    adapter.attach()
    adapter.merge()
    assert model.tokenizer().render_chat(ASK) == gemma


def test_a_new_adapter_does_not_inherit_the_format_of_the_one_it_replaces(base, tmp_path):
    train(base, tmp_path / "adapter")
    train(base, tmp_path / "adapter", [{"text": "plain text"}])
    assert not tokenizer_of(base, tmp_path / "adapter").has_chat_template


def test_a_users_template_in_the_output_folder_is_kept_and_named(base, tmp_path):
    train(base, tmp_path / "adapter", [{"text": "plain text"}])
    (tmp_path / "adapter/chat_template.jinja").write_text(OTHER)
    with pytest.warns(UserWarning, match=r"already holds chat_template\.jinja"):
        train(base, tmp_path / "adapter", [{"text": "plain text"}])
    assert (tmp_path / "adapter/chat_template.jinja").read_text() == OTHER


def test_a_model_that_took_a_format_can_resume_its_own_run(base, tmp_path):
    model = train(base, "", checkpoint_dir=tmp_path / "run", checkpoint_every=1)
    result = model.train_sft(echo_chats(2), max_steps=2, resume_path=tmp_path / "run")
    assert result.steps == 2


def test_the_tokenizer_files_of_a_peft_folder_come_before_the_models(tmp_path):
    folder = tiny.make_model(tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("the base's")
    train(folder, tmp_path / "ours")
    mlx.convert_lora_adapter(tmp_path / "ours", tmp_path / "peft", "peft")
    settings = {"chat_template": OTHER, "eos_token": "<|endoftext|>"}
    (tmp_path / "peft/tokenizer_config.json").write_text(json.dumps(settings))
    mlx.convert_lora_adapter(tmp_path / "peft", tmp_path / "back", "mlx-lm")
    mlx.fuse_lora_into_model_pack(
        model_path=folder, adapter_path=tmp_path / "back", output_path=tmp_path / "fused"
    )
    for tokenizer in (
        tokenizer_of(folder, tmp_path / "peft"),
        tokenizer_of(tmp_path / "fused", ""),
    ):
        assert tokenizer.render_chat(ASK, tools=[{}]) == "[user]Tide?<|endoftext|>"
    assert "chat_template" not in (tmp_path / "fused/tokenizer_config.json").read_text()


def test_a_models_own_files_are_not_replaced(base):
    with pytest.warns(UserWarning, match="holds a model"):
        train(base, base)
    assert not mlx.load_tokenizer(base).has_chat_template
    assert (base / "tokenizer.json").exists()


def test_an_untrained_end_of_turn_is_named_before_the_run(base, tmp_path):
    tensors = load_file(base / "model.safetensors")
    head, end = tensors["lm_head.weight"], mlx.load_tokenizer(base).token_id("<|im_end|>")[0]
    head[end] = head[-1] * np.float32(1.01)
    save_file(tensors, base / "model.safetensors")
    with pytest.warns(UserWarning, match=r"untrained.*--train-tokens '<\|im_end\|>'"):
        train(base, tmp_path / "adapter")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(base, tmp_path / "remedied", lora=mlx.LoRAConfig(train_tokens=["<|im_end|>"]))


def test_a_fully_tuned_model_has_the_format(base, tmp_path):
    train(base, tmp_path / "full", lora=mlx.LoRAConfig(method="full"))
    assert mlx.load_tokenizer(tmp_path / "full").chat_template.render(ASK, True) == CHATML
