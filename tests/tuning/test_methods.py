"""DoRA, trained tokens and full fine-tuning, from the first step to the saved result."""

import json

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.api.config import RunConfig
from pymlxc.cli.main import main
from pymlxc.train.data.examples import plan_examples
from pymlxc.train.loop.trainer import LoRATrainer
from pymlxc.train.methods.sft import NextTokenObjective
from support import packs, tiny
from support.peer_logits import IDS, ours
from support.runs import make_rows

ROWS = [{"text": f"the {word} <new> sat"} for word in ("cat", "dog", "hen", "fox")]
NEW = {"add_tokens": ["<new>", "<newer>"]}
FORMS = {
    "dora": {"method": "dora", "rslora": True, "targets": ["v_proj", "up_proj"], "dropout": 0.1},
    "tables": {"targets": ["embed_tokens", "lm_head", "v_proj"], "train_tokens": [7], **NEW},
    "tokens": {"train_tokens": ["a"], **NEW},
    "full": {"method": "full", **NEW},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    made = {
        name: tiny.make_model(root / name, tie_word_embeddings=name == "tied")
        for name in ("tied", "untied")
    }
    mlx.quantize_model_pack(model_path=made["tied"], output_path=root / "4-bit", group_size=32)
    return made | {"4-bit": root / "4-bit"}


def logits(model):
    return mlx.training_model(model).forward(mlx.array([IDS])).numpy()[0]


def train(folder, stop_after=None, **settings):
    model = mlx.load_model(folder)
    stop = {"batchEnd": lambda event: event.step == stop_after and event.process.stop()}
    settings = {"epochs": 2, "batch_size": 2, "learning_rate": 0.01, **settings}
    return model, model.train_sft(ROWS, events=stop, **settings)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("base", "form"),
    [(b, f) for b in ("tied", "untied", "4-bit") for f in FORMS if (b, f) != ("4-bit", "full")],
)
def test_each_form_survives_resuming_loading_merging_and_fusing(folders, tmp_path, base, form):
    folder, out = folders[base], tmp_path / "run"
    model, whole = train(folder, **FORMS[form])
    expected = logits(model)
    assert whole.losses[-1] < whole.losses[0]
    settings = {"checkpoint_dir": out, "gradient_checkpointing": True, **FORMS[form]}
    assert train(folder, 1, **settings)[1].stopped
    resumed, _ = train(folder, resume=True, **settings)
    np.testing.assert_allclose(logits(resumed), expected, atol=1e-4)
    if form != "full":
        np.testing.assert_array_equal(ours(folder, out), logits(resumed))
        np.testing.assert_allclose(logits(model.merge_lora()), expected, atol=1e-4)
        options = {"model_path": folder, "adapter_path": out, "dtype": "float32"}
        out = mlx.fuse_lora_into_model_pack(output_path=tmp_path / "fused", **options).output_path
    np.testing.assert_allclose(ours(out), expected, atol=2e-4)
    index, is_known = mlx.load_tokenizer(out).token_id("<newer>")
    assert is_known == (form != "dora") and index < expected.shape[1]


@pytest.mark.parametrize("base", ["tied", "untied", "4-bit"])
def test_new_updates_change_nothing_and_leave_no_trace(folders, base):
    model = mlx.load_model(folders[base])
    before = logits(model)
    for config in ({"method": "dora"}, {"target_keys": ["lm_head"], **NEW}):
        mlx.new_lora(model, mlx.LoRAConfig(**config))
        np.testing.assert_allclose(logits(model)[:, : before.shape[1]], before, atol=1e-4)
        model.unload_lora()
    np.testing.assert_array_equal(logits(model), before)
    assert not mlx.training_model(model).tokenizer().token_id("<new>")[1]


@pytest.mark.parametrize("base", ["tied", "untied"])
def test_only_the_named_rows_change_and_the_data_uses_new_tokens(folders, tmp_path, base):
    model, result = train(folders[base], save_path=tmp_path / "a", train_tokens=[9], **NEW)
    tokenizer = mlx.training_model(model).tokenizer()
    assert result.data.target_tokens == sum(len(tokenizer.encode(row["text"])) for row in ROWS)
    options = {"model_path": folders[base], "adapter_path": tmp_path / "a"}
    mlx.fuse_lora_into_model_pack(output_path=tmp_path / "f", **options)
    old, new = packs.load_pack(folders[base]), packs.load_pack(tmp_path / "f")
    assert old.keys() == new.keys()
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & old.keys():
        size = tokenizer.vocab_size - 2
        assert np.flatnonzero((new[name][:size] != old[name][:size]).any(1)).tolist() == [9]
    gguf = pytest.importorskip("gguf")
    mlx.quantize_model_pack_to_gguf(model_path=tmp_path / "f", output_path=tmp_path / "g")
    reader = gguf.GGUFReader(next((tmp_path / "g").glob("*.gguf")))
    assert reader.fields["tokenizer.ggml.tokens"].contents()[size] == "<new>"


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({"layers": 1}, lambda name: "layers.1." in name),
        ({"freeze": ["lm_head", "*norm"]}, lambda name: "proj" in name),
        ({"freeze": ["layers.0", "mlp"], "layers": 2}, lambda n: "s.1." in n and "mlp" not in n),
    ],
)
def test_full_fine_tuning_leaves_the_rest_alone(folders, tmp_path, settings, trained):
    train(folders["tied"], method="full", save_path=tmp_path, **settings)
    old, new = packs.load_pack(folders["tied"]), packs.load_pack(tmp_path)
    assert [n for n in old if not np.array_equal(old[n], new[n])] == list(filter(trained, old))


def test_an_adapter_takes_the_last_layers_and_spares_frozen_names(folders):
    config = mlx.LoRAConfig(target_keys=["all-linear", "lm_head"], layers=1, freeze=["self_attn"])
    names = mlx.new_lora(mlx.load_model(folders["untied"]), config).sorted_names()
    assert names == ["lm_head", *(f"model.layers.1.mlp.{n}_proj" for n in ("down", "gate", "up"))]


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ("4-bit", {"method": "full"}, "is quantised.*--method lora"),
        ("tied", {"method": "full", "rank": 4}, "rank does not apply"),
        ("tied", {"method": "full", "targets": ["q_proj", "v_proj"]}, "keys does not apply"),
        ("tied", {"freeze": ["lm_head"], **NEW}, "while lm_head is frozen"),
        ("tied", {"method": "full", "layers": 1, **NEW}, "embed_tokens.weight is frozen"),
        ("tied", {"method": "full", "freeze": ["mpl"]}, "'mpl' matches no layer"),
        ("tied", {"method": "full", "keep_best": True, **NEW}, "need validation"),
        ("tied", {"method": "qlora"}, "one of lora, dora, full"),
        ("tied", {"freeze": ["self_attn"]}, "nothing is left"),
        ("tied", {"layers": 3}, "last 3 layers of a model that has 2"),
        ("tied", {"layers": 1, "targets": ["layers.0.mlp.up_proj"]}, "matches no layer"),
        ("tied", {"method": "dora", "targets": ["lm_head"]}, "DoRA cannot adapt"),
        ("tied", {"train_tokens": ["<new>"]}, "not one token.*--add-tokens"),
        ("tied", {"train_tokens": [10**6]}, "outside the vocabulary"),
        ("tied", {"keep_best": True, **NEW}, "need validation"),
    ],
)
def test_a_refused_run_leaves_the_model_as_it_was(folders, base, settings, message):
    model = mlx.load_model(folders[base])
    with pytest.raises(ValueError, match=message):
        model.train_sft(ROWS, **settings)
    np.testing.assert_array_equal(logits(model), ours(folders[base]))
    assert not mlx.training_model(model).tokenizer().token_id("<new>")[1]


def test_settings_without_effect_are_reported(folders, capsys):
    with pytest.warns(UserWarning, match="freezing mlp has no effect.*q_proj"):
        mlx.new_lora(mlx.load_model(folders["tied"]), mlx.LoRAConfig(freeze=["mlp"]))
    # 8 is the default.
    line = f"dpo --model {folders['tied']} --data d --out o --method full --rank 8"
    assert main(line.split())
    assert "rank does not apply" in capsys.readouterr().err


@pytest.mark.parametrize(("before", "now"), [("lora", "full"), ("full", "dora"), ("dora", "lora")])
def test_a_resume_names_a_changed_method(folders, tmp_path, before, now):
    train(folders["tied"], method=before, max_steps=1, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=f"01: --method was '{before}' and is now '{now}'$"):
        train(folders["tied"], method=now, resume=True, checkpoint_dir=tmp_path)


def test_a_trained_model_never_replaces_other_weights(folders):
    with pytest.raises(FileExistsError, match="already holds weights"):
        train(folders["tied"], method="full", save_path=folders["untied"])


@pytest.mark.parametrize(
    ("config", "format", "message"),
    [
        ({"method": "dora"}, "go-mlx", "DoRA; write mlx-lm or peft or pymlxc"),
        ({"target_keys": ["q_proj", "lm_head"]}, "go-mlx", "changes to lm_head"),
        ({"train_tokens": [3]}, "mlx-lm", "trained rows of model.embed_tokens and lm_head"),
    ],
)
def test_a_format_refuses_what_it_cannot_hold(folders, tmp_path, config, format, message):
    adapter = mlx.new_lora(mlx.load_model(folders["untied"]), mlx.LoRAConfig(**config))
    with pytest.raises(ValueError, match=f"{format}'s format cannot hold {message}"):
        adapter.save(tmp_path / "no", format=format)
    adapter.save(tmp_path / "own")
    assert not (tmp_path / "no").exists()
    # go-mlx takes the names that it knows and passes over the rest.
    assert not any("lora_" in name for name in packs.load_pack(tmp_path / "own"))
    with pytest.raises(ValueError, match="only plain LoRA"):
        mlx.merge_lora_adapters([mlx.ModelMergeSource(tmp_path / "own")] * 2, tmp_path / "no")
    tiny.edit_json(tmp_path / "own" / "adapter_config.json", version=2)
    with pytest.raises(ValueError, match="newer pymlxc"):
        mlx.inspect_lora_adapter(tmp_path / "own")


@pytest.mark.parametrize("start", ["new", "continued", "full"])
def test_the_reference_is_the_start_of_the_run_also_after_a_resume(folders, tmp_path, start):
    class Anchored(NextTokenObjective):
        reference = "start"

    def trainer(**settings):
        net = mlx.training_model(mlx.load_model(folders["tied"]))
        method = "full" if start == "full" else "lora"
        config = mlx.SFTConfig(method=method, checkpoint_dir=tmp_path / "run", **settings)
        data = plan_examples(net, make_rows(2), [], config.batching(), config)
        return LoRATrainer(net, Anchored(net, config, config.batching()), data, config)

    earlier = tmp_path / "earlier" if start == "continued" else ""
    if earlier:
        train(folders["tied"], save_path=earlier)
    trainer(max_steps=1, resume_path=earlier).run()
    tuned, expected = (
        trainer(max_steps=2, resume=True).run().trainable,
        ours(folders["tied"], earlier),
    )
    with tuned.reference():
        np.testing.assert_array_equal(logits(tuned.model), expected)
    assert not np.array_equal(logits(tuned.model), expected)


@pytest.mark.parametrize("flags", ["--method full --layers 1", "--method dora --add-tokens <new>"])
@pytest.mark.parametrize("command", ["train", "grpo", "distill"])
def test_every_command_takes_each_method(folders, tmp_path, capsys, command, flags):
    model, data, out = str(folders["tied"]), tmp_path / "rows.jsonl", tmp_path / "out"
    data.write_text(json.dumps({"prompt": "a <new>", "response": "b", "answer": "b"}))
    own = {
        "train": [],
        "grpo": ["--reward", "exact_answer", "--max-tokens", "2"],
        "distill": ["--teacher", model],
    }[command]
    words = [command, "--model", model, "--data", str(data), "--out", str(out), *own]
    status = main([*words, *flags.split()])
    if command == "distill" and "<new>" in flags:
        assert status and "tokeniz" in capsys.readouterr().err  # the teacher lacks the token
    else:
        assert not status
        assert (ours(out) if "full" in flags else ours(model, out)).shape[0] == len(IDS)


def test_every_training_config_takes_keywords_named_like_the_flags():
    exported = (getattr(mlx, name) for name in mlx.__all__ if name.endswith("Config"))
    kinds = [kind for kind in exported if issubclass(kind, RunConfig)]
    assert len(kinds) >= 3
    for kind in kinds:
        shared = mlx.LoRAConfig(rank=4)
        config = kind(lora=shared, method="dora", rslora=True, targets=["o_proj"])
        assert (config.lora.method, config.lora.scale, config.targets) == ("dora", 8, ["o_proj"])
        assert shared == mlx.LoRAConfig(rank=4)
