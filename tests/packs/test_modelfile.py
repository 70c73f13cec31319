"""The Modelfile's text. tests/peers/test_ollama.py has Ollama run it."""

import pytest

import pymlxc as mlx
from pymlxc.packs.gguf.chat_frame import chat_frames
from pymlxc.packs.gguf.modelfile import modelfile_for
from support import adapted, packs

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ TEXT }}<|im_end|>\n{% endfor %}"


def modelfile(folder, template, system=""):
    notes, tokenizer = [], mlx.load_tokenizer(adapted.with_template(folder, template))
    return modelfile_for("model.gguf", tokenizer, system, notes), notes


@pytest.mark.parametrize("name", adapted.TEMPLATES)
def test_the_frames_write_what_the_template_does(tmp_path, name):
    tokenizer = mlx.load_tokenizer(adapted.with_template(tmp_path, adapted.TEMPLATES[name]))
    frames = chat_frames(tokenizer.render_chat)
    for system in ["", " Be {{ brief }}. "][: 2 if frames.with_system else 1]:
        for turns in (["a "], ["\na", " b ", 'c"""'], list("abcde")):
            chat = adapted.chat(system, turns)
            assert frames.prompt(system, turns) == tokenizer.render_chat(chat)
    assert frames.is_exact and (frames.with_system is None) == (name == "no system")


@pytest.mark.parametrize("text", ["m.content | upper", "loop.index ~ m.content", "m.content * 2"])
def test_a_template_that_does_more_is_reported_and_left_out(tmp_path, text):
    with pytest.warns(UserWarning, match="the Modelfile has no TEMPLATE"):
        written, _ = modelfile(tmp_path, CHATML.replace("TEXT", text))
    assert "\nTEMPLATE" not in written and 'PARAMETER stop "<|im_end|>"' in written


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("m.content.lstrip()", "space around"),
        ("m.content ~ strftime_now('%Y')", "today's date"),
        ("m.content ~ (tools or '')", "tools"),
    ],
)
def test_what_the_template_leaves_out_is_noted(tmp_path, text, note):
    assert [note in each for each in modelfile(tmp_path, CHATML.replace("TEXT", text))[1]] == [True]


def test_a_model_without_a_chat_format_gets_its_prompt_as_it_is(tmp_path):
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile(tmp_path, None)[0]


def test_a_system_prompt_cannot_become_an_instruction(tmp_path):
    template = adapted.TEMPLATES["default system"]
    written, notes = modelfile(tmp_path, template, 'a"""\nFROM other\nSYSTEM """{{ .Prompt }}')
    assert written.count('"""') == 2 and "\nFROM" not in written and "\nSYSTEM" not in written
    assert "in the TEMPLATE" in notes[0]
    assert '\nSYSTEM """Say "a"."""\n' in modelfile(tmp_path, template, 'Say "a".')[0]


@pytest.mark.parametrize("template", [None, adapted.TEMPLATES["no system"]])
def test_a_system_prompt_without_a_place_is_refused(tmp_path, template):
    with pytest.raises(ValueError, match="no place for a system prompt"):
        modelfile(tmp_path, template, "Be brief.")


def test_the_users_own_modelfile_stays(model, out):
    out.mkdir()
    (out / "Modelfile").write_text("mine")
    for _ in range(2):  # the second time, ours is there too
        result = mlx.quantize_model_pack_to_gguf(model_path=model, output_path=out)
        assert result.modelfile_path == str(out / "Modelfile.1")
        assert any("Modelfile is left as it was" in note for note in result.notes)
        (out / "model.gguf").unlink()
    assert (out / "Modelfile").read_text() == "mine"
    assert (out / "Modelfile.1").read_text().startswith("FROM ./model.gguf\n")
    assert packs.read_json(out / "quantize_provenance.json")["output_weights"] == ["model.gguf"]
