import json
import weakref

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.api.export import checker as module
from pymlxc.cli.main import main
from support import adapted, chats, gguf_files, tiny

ROWS = [{"input_ids": list(range(start, start + 9))} for start in (5, 20, 31)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A model, its 4-bit copy, and for each an adapter that has begun to learn the rows."""
    root = tmp_path_factory.mktemp("checks")
    mlx.quantize_model_pack(model_path=tiny.make_model(root / "model"), output_path=root / "4-bit")
    chats.write_jsonl(root / "rows.jsonl", ROWS)
    for name in ("model", "4-bit"):
        settings = {"max_steps": 3, "learning_rate": 5e-4, "save_path": root / f"{name}-adapter"}
        mlx.load_model(root / name).train_sft(ROWS, batch_size=3, **settings)
    return root


@pytest.fixture
def run(root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(root)

    def run(line):
        return main(
            [*line.split(), "--quiet", "--out", str(tmp_path / "out")]
        ), *capsys.readouterr()

    return run


def by_numpy(model, **options):
    """The mean loss and the likeliest tokens, from whole logits."""
    losses, choices = [], []
    for ids in (row["input_ids"] for row in ROWS):
        logits = gguf_files.logits(model, ids[:-1], **options).astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(8), ids[1:]])
        choices += list(logits.argmax(1))
    return np.mean(losses), np.array(choices)


def test_the_figures_are_those_of_the_three_models(root, run, tmp_path, monkeypatch):
    monkeypatch.setattr("pymlxc.api.export.scoring._LOGITS_AT_ONCE", 2000)
    line = "gguf --adapter model-adapter --format q4_0 --check rows.jsonl --json"
    found = json.loads(run(line)[1])
    (base, _), (export, theirs) = by_numpy(root / "model"), by_numpy(tmp_path / "out")
    adapter, ours = by_numpy(root / "model", adapter_path=root / "model-adapter")
    losses = [found[f"{name}_loss"] for name in ("base", "adapter", "export")]
    np.testing.assert_allclose(losses, [base, adapter, export], rtol=1e-4)
    assert found["gain_kept"] == pytest.approx((base - export) / (base - adapter), abs=0.02)
    assert 0 < found["agreement"] == np.mean(ours == theirs) < 1
    assert (found["samples"], found["tokens"]) == (3, 24)


def test_a_faithful_export_gives_no_warning(run):
    code, text, errors = run("fuse --adapter model-adapter --check rows.jsonl")
    assert (code, errors) == (0, "")
    assert "gain kept 100.0% agreement 100.0%" in " ".join(text.split())


def test_a_lost_gain_names_its_remedy(run):
    errors = run("fuse --model 4-bit --adapter 4-bit-adapter --requantize --check rows.jsonl")[2]
    assert "of the adapter's gain" in errors and "fuse without --requantize" in errors


def test_an_export_of_other_weights_or_another_chat_format_is_caught(root, tmp_path):
    checker = mlx.ExportChecker(ROWS, root / "model", root / "model-adapter")
    with pytest.warns(UserWarning, match="keeps .% of the adapter's gain.*--format f16"):
        checker.check(gguf_files.export(tiny.make_model(tmp_path / "base"), "q8_0"))
    checker = mlx.ExportChecker(chats.echo_chats(3), root / "model", max_samples=2)
    with pytest.warns(UserWarning, match="other tokens than training's for 2 of 2 rows"):
        found = checker.check(adapted.with_template(tmp_path / "other", adapted.OWN_FORMAT))
    assert (found.adapter_loss, found.gain_kept, found.agreement) == (None, None, 1)


@pytest.mark.parametrize("case", ["added tokens", "own chat format"])
def test_rows_are_read_as_the_adapter_reads_them(tmp_path, case, recwarn):
    # A GPU would compute a bfloat16 base in bfloat16, which moves a few tokens' loss by 0.3%.
    base, adapter = adapted.make(tmp_path, case, "float32")
    rows = [{"messages": [{"role": r, "content": " a <new>"} for r in ("user", "assistant")]}]
    options = {"model_path": base, "adapter_path": adapter}
    file = mlx.quantize_model_pack_to_gguf(output_path=tmp_path / "o", format="f16", **options)
    found = mlx.ExportChecker(rows, **options).check(file.output_path)
    assert not [each for each in recwarn if "export" in str(each.message)]
    loss = mlx.run_model_eval(mlx.load_model(base, adapter_path=adapter), rows).metrics.loss
    assert [found.adapter_loss, found.export_loss] == pytest.approx([loss, loss], rel=2e-3)


def test_an_adapter_that_gains_nothing_has_no_share_to_keep(root, tmp_path):
    mlx.new_lora(mlx.load_model(root / "model"), mlx.LoRAConfig()).save(tmp_path / "new")
    with pytest.warns(UserWarning, match="does not lower the loss"):
        found = mlx.ExportChecker(ROWS, root / "model", tmp_path / "new").check(root / "model")
    assert found.gain_kept is None and found.agreement == 1


def test_one_model_is_in_memory_at_a_time_and_the_base_is_scored_once(root, monkeypatch):
    loaded, load = [], module.load_internal

    def watched(*arguments):
        assert not any(each() for each in loaded)
        loaded.append(weakref.ref(decoder := load(*arguments)))
        return decoder

    monkeypatch.setattr(module, "load_internal", watched)
    checker = mlx.ExportChecker(ROWS, adapter_path=root / "model-adapter")
    assert not loaded
    for _ in range(2):
        with pytest.warns(UserWarning, match="--dtype float32"):
            checker.check(root / "model")
    assert len(loaded) == 3


@pytest.mark.parametrize("command", ["fuse", "gguf"])
@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "bad.jsonl"),
        ("", "", "no samples"),
        ('{"text": "a"}\n' * 1200 + "{", "", "1201"),
        ('{"input_ids": [1, 99999]}', "", "99999"),
        ('{"text": "a"}', "--columns prompt=absent", "absent"),
    ],
    ids=["absent", "empty", "late", "foreign ids", "columns"],
)
def test_bad_rows_are_refused_before_anything_is_written(
    run, tmp_path, command, content, flags, message
):
    if content is not None:
        (tmp_path / "bad.jsonl").write_text(content)
    line = f"{command} --model model --adapter model-adapter --check {tmp_path}/bad.jsonl {flags}"
    code, _, errors = run(line)
    assert code == 2 and message in errors and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("prompts", "flag", "is_noted"),
    [("AA", "", True), ("AA", "--system A", False), ("AB", "", False)],
)
def test_a_system_prompt_that_ollama_would_lack_is_noted(run, tmp_path, prompts, flag, is_noted):
    rows = [{"messages": adapted.chat(prompt, ["a", "b"])} for prompt in prompts]
    chats.write_jsonl(tmp_path / "rows.jsonl", rows)
    code, _, errors = run(f"gguf --model model --check {tmp_path}/rows.jsonl {flag}")
    assert code == 0 and ("the system prompt 'A'" in errors) == is_noted
    assert ('SYSTEM "A"' in (tmp_path / "out" / "Modelfile").read_text()) == bool(flag)


def test_a_flag_of_the_check_needs_the_check(run):
    assert "--max-seq-len applies only with --check" in run("gguf --model model --max-seq-len 0")[2]


@pytest.mark.parametrize("case", ["phi3", "lfm2", "gpt_oss", "qwen3_next", "olmo3", "granite"])
def test_each_family_that_exports_can_be_checked(run, tmp_path, case):
    model = gguf_files.make_model(tmp_path / "m", *gguf_files.CASES[case])
    found = json.loads(run(f"gguf --model {model} --format f16 --check rows.jsonl --json")[1])
    assert found["export_loss"] == pytest.approx(by_numpy(model)[0], rel=1e-3)
