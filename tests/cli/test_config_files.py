"""`--config`, with our keys and with mlx-lm's."""

import json
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc.api.recipes.keys import CONFIGS, keys_of
from pymlxc.cli import recipe
from pymlxc.cli.main import build_parser, main
from pymlxc.common.checks import SWITCH
from pymlxc.common.settings import declared
from support import tiny
from support.chats import chat, echo_chats, write_jsonl

YAML = """\
model: model  # a comment
data: data
out: 2024
lr: 1e-5
steps: 1_000
warmup: 10%
distributed: off
no-shuffle: yes
teacher_cache_mb:
lora: {rank: 4, targets: "q_proj, up_proj"}
columns: {response: sql, id: }
""".replace("teacher_cache_mb", "seed")
TOML = """\
model = "model"
data = ["data"]
checkpoint_dir = "2024"
max_steps = 1e3
warmup_steps = 0.1
distributed = "off"
shuffle = false
columns = "response=sql,id="
[adamw]
learning_rate = 0.00001
[lora]
rank = 4
target_keys = ["q_proj", "up_proj"]
"""
MEANT = {
    "model": "model",
    "data": ["data"],
    "checkpoint_dir": "2024",
    "learning_rate": 1e-5,
    "max_steps": 1000,
    "warmup_steps": 0.1,
    "distributed": "off",
    "shuffle": False,
    "rank": 4,
    "target_keys": ["q_proj", "up_proj"],
    "columns": {"response": "sql", "id": ""},
}
OURS = "model: model\ndata: data\nout: out\n"
THEIRS = "model: model\ndata: data\ntrain: true\n"
PARSER = build_parser()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    tiny.make_model(folder / "model")
    (folder / "data").mkdir()
    for split in ("train", "valid"):
        write_jsonl(folder / f"data/{split}.jsonl", echo_chats(4))
    return folder


@pytest.fixture(autouse=True)
def folder(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "data"):
        Path(name).symlink_to(project / name)


def gathered(text, flags="", name="run.yaml", command="train"):
    Path(name).write_text(text)
    args = PARSER.parse_args([command, *(["-c", name] if text else []), *flags.split()])
    recipe.complete(args)
    return args.recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yml", YAML), ("a.TOML", TOML), ("a.json", json.dumps(MEANT, indent=1))]
)
def test_each_syntax_means_the_same(name, text, encoding):
    Path(name).write_text(text, encoding, newline="\r\n")
    assert mlx.load_recipe(name).settings == MEANT


def test_flags_win_over_the_file_and_that_over_the_preset():
    text = f"{OURS}preset: recommended\nrank: 4\nlr: 5e-4\nsteps: 9\nbatch_size: 2\nbeta2: 0.9"
    config = gathered(text, "--batch-size 4 --epochs 2").config()
    assert (config.batch_size, config.epochs, config.max_steps) == (4, 2, 0)
    assert (config.rank, config.peak_learning_rate(), config.adamw.beta2) == (4, 5e-4, 0.9)
    assert (config.targets, config.checkpoint_every) == (["all-linear"], 100)
    with pytest.warns(UserWarning, match="rank cannot apply, as no adapter is made"):
        assert gathered(f"{OURS}rank: 4", "--method full").config().lora.method == "full"


@pytest.mark.parametrize("command", CONFIGS)
def test_every_flag_is_a_key_with_the_same_default(command):
    own = {"distill": "teacher: model", "grpo": "reward: exact_answer"}.get(command, "")
    chosen = gathered(f"{OURS}command: {command}\n{own}", command=command)
    assert mlx.load_recipe("run.yaml") == chosen
    config, parser = chosen.config(), PARSER._subparsers._group_actions[0].choices[command]
    dests = {action.dest for action in parser._actions if not action.dest.startswith("mlx_lm")}
    assert dests - keys_of(command).keys() == {"help", "json", "progress", "config"}
    assert config.peak_learning_rate() == parser.get_default("learning_rate")
    assert (config.batch_size, config.max_grad_norm) == (4, 1)


@pytest.mark.parametrize("command", CONFIGS)
def test_a_flag_undoes_each_switch_of_a_file(command):
    text = OURS + {"distill": "teacher: model", "grpo": "reward: exact_answer"}.get(command, "")
    switches = {name: it for name, it in keys_of(command).items() if it.kind is SWITCH and it.flag}
    assert {"shuffle", "resume", "dry_run"} <= switches.keys()
    for name, setting in switches.items():
        value, plain = not setting.default, setting.flag.replace("--no-", "--")
        undo = plain.replace("--", "--no-") if plain == setting.flag else plain
        for flags, expected in (("", value), (undo, not value), (f"{undo} {setting.flag}", value)):
            chosen = gathered(f"{text}\n{name}: {value}", flags, command=command)
            assert chosen.settings[name] is expected, (name, flags)


def test_a_files_dry_run_and_resume_act_as_the_flags_do(capsys):
    def steps(text, flags=""):
        Path("run.yaml").write_text(text)
        assert main(["train", "-c", "run.yaml", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)["steps"]

    dry = "model: model\ndata: data\nsteps: 2\ndry_run: true\n"
    assert steps(dry, "--report-to tensorboard") == steps(dry, "--out out") == 2
    assert {path.name for path in Path().iterdir()} == {"model", "data", "run.yaml"}
    assert steps(dry, "--out out --no-dry-run") == 2 and Path("out/step-000002").exists()
    assert steps("out: out\nresume: true\nsteps: 3", "--dry-run") == 1
    assert steps("out: out\nresume: true\nsteps: 3") == 3


def test_a_preset_flag_that_the_file_overrules_is_reported():
    text = f"{OURS}rank: 3\nlr: 7e-5\nseed: 1\nalpha: 5"
    with pytest.warns(UserWarning, match="run.yaml sets rank, learning_rate, so the preset"):
        assert gathered(text, "--preset recommended --alpha 7").config().rank == 3


def test_a_flags_name_has_the_flags_unit():
    for key, size in (("teacher_cache_mb", 3 << 20), ("teacher_cache_bytes", 3)):
        chosen = gathered(f"{OURS}teacher: model\n{key}: 3", command="distill")
        assert chosen.config().teacher_cache_bytes == size


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{OURS}rnak: 4", "unknown key 'rnak'; did you mean rank?"),
        ("model: m\nitres: 4", "did you mean iters?"),
        (f"{OURS}beta: 0.1", "beta is a setting of dpo and kto, not of train"),
        (f"{OURS}rank: 4\nrank: 8", "it gives rank twice"),
        (f"{OURS}lr: 1\nlearning_rate: 2", "lr and learning_rate set the same thing"),
        (f"{OURS}steps: 1\nepochs: 2", "steps and epochs set the same thing"),
        (f"{OURS}lr: 1,5", "lr must be a number above 0, got '1,5'"),
        (f"{OURS}rank: 2.5", "rank must be a whole number above 0"),
        (f"{OURS}pack: maybe", "pack must be True or False"),
        (f"{OURS}freeze: {{a: b}}", "not a table"),
        (f"{OURS}command: dpo", "it is for pymlxc dpo"),
        (f"{OURS}max_seq_length: 9", "max_seq_length is mlx-lm's and out is pymlxc's"),
        ("a: [", "not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: 1\n---\nb: 2", "several YAML documents"),
        ("# nothing", "holds no settings"),
        ("- rank", "keys with values"),
        (BOMB, "more than 200,000 values"),
        ("model: m\ntrain: false", "train is false"),
        (f"{THEIRS}optimizer: muon", "optimizer is muon"),
        (f"{THEIRS}optimizer_config: {{adam: {{weight_decay: 1}}}}", "unknown key 'weight_decay'"),
        (f"{THEIRS}lora_parameters: {{alpha: 16}}", "mlx-lm reads scale"),
        (f"{THEIRS}lr_schedule: {{name: step_decay, arguments: [1]}}", "must be the list"),
        (f"{THEIRS}hf_dataset: {{path: a/b, train_split: a+b}}", "train_split is a+b"),
        (f"{THEIRS}hf_dataset: {{path: billsum}}", "a data set of the Hub as owner/name"),
        ("model: m\nlora_layers: 4", "lora_layers is from an older mlx-lm; write num_layers"),
        (f"{THEIRS}iters: 3\ngrad_accumulation_steps: 4", "one update takes 4 batches"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=r"^run\.yaml: ") as caught:
        gathered(text)
    assert message in str(caught.value)


def test_an_empty_out_does_not_start_a_run_that_saves_nothing():
    with pytest.raises(ValueError, match="required: --out"):
        gathered('model: model\ndata: data\nout: ""')


def test_a_key_given_twice_in_json_or_toml():
    for name, text in (("a.json", '{"rank": 1, "rank": 2}'), ("a.toml", "rank = 1\nrank = 2")):
        with pytest.raises(ValueError, match=r"twice|not valid TOML"):
            gathered(text, name=name)


def test_a_file_that_either_program_reads_is_ours_with_a_warning():
    shared = "model: model\ndata: data\nlearning_rate: 1e-4\n"
    with pytest.warns(UserWarning, match="is read with pymlxc's defaults"):
        assert gathered(shared, "--out out").config().alpha == 16
    with pytest.warns(UserWarning, match="--train is mlx-lm's.*alpha 160.*loss on prompts too"):
        assert gathered(shared, "--train").config().alpha == 160


@pytest.mark.filterwarnings("ignore:.* is mlx-lm's, so")
def test_mlx_lms_keys_and_flags_keep_its_meanings():
    text = f"{THEIRS}iters: 50\ngrad_accumulation_steps: 4\nsteps_per_eval: 20\ntest: true\n"
    text += "lora_parameters: {rank: 4, scale: 10, keys: [self_attn.q_proj]}\nprompt_feature: q"
    with pytest.warns(UserWarning, match=r"no effect: test \(run pymlxc eval"):
        chosen = gathered(text, "--rank 2 --save-every 40 --num-layers -1 --learning-rate 3e-4")
    config = chosen.config()
    assert (config.max_steps, config.eval_every, config.checkpoint_every) == (12, 5, 10)
    assert (config.rank, config.lora.scale, config.layers) == (2, 10, 0)
    assert (config.peak_learning_rate(), config.adamw.weight_decay) == (3e-4, 0)
    assert (config.max_grad_norm, config.bias_correction, config.valid_samples) == (0, False, 100)
    assert (config.checkpoint_dir, chosen.settings["columns"]) == ("adapters", {"prompt": "q"})
    full = gathered(f"{THEIRS}fine_tune_type: full\nnum_layers: -1").config()
    assert (full.method, full.layers) == ("full", tiny.make_config()["num_hidden_layers"])
    hub = "hf_dataset: {path: a/b, config: {name: main}, train_split: train, valid_split: test}"
    assert gathered(THEIRS + hub).settings["valid"] == ["a/b:main:test"]
    usual = gathered(THEIRS + "hf_dataset: {path: a/b}").settings
    assert (usual["data"], usual["valid"]) == (["a/b:train[:80%]"], ["a/b:train[-10%:]"])
    with pytest.raises(ValueError, match="all that a preset would set"):
        gathered(THEIRS, "--preset recommended")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --iters 5", "--iters is mlx-lm's; use --steps"),
        ("dpo --num-layers=4", "for mlx-lm's --num-layers, use --layers"),
        ("generate --prompt a --temp 1", "for mlx-lm's --temp, use --temperature"),
        ("fuse --adapter a --out b --adapter-path c", "for mlx-lm's --adapter-path, use --adapter"),
    ],
)
def test_mlx_lms_flags_name_ours(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_the_tokens_that_each_scope_trains_on():
    model, row = mlx.load_model("model"), chat("a", "b c", "d", "e")
    scopes = ("last_reply", "replies", "all")
    runs = [model.train_sft([row], train_on=scope).run for scope in scopes]
    encode = model.tokenizer().encode
    first, last = (len(encode(f"{text}<|im_end|>")) for text in ("b c", "e"))
    whole = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in row["messages"])
    assert [run.loss_tokens for run in runs] == [last, first + last, len(encode(whole)) - 2]


@pytest.mark.parametrize("rows", ["data", "data/train.jsonl"])
def test_the_command_shows_the_continuations_of_eval_prompts(capsys, rows):
    prompts = "steps: 2\neval_every: 2\neval_prompts: [say]\neval_max_tokens: 2"
    Path("run.yaml").write_text(f"model: model\ndata: {rows}\n{prompts}")
    assert main(["train", "-c", "run.yaml", "--out", "a", "--json", "--quiet"]) == 0
    (said,) = json.loads(capsys.readouterr().out)["evaluations"]
    assert (said["step"], said["prompt"]) == (2, "say")
    assert main(["train", "-c", "run.yaml", "--out", "b"]) == 0
    shown = capsys.readouterr()
    assert f"step 2: 'say' -> {said['text']!r}" in shown.out
    assert f"step 2: 'say' -> {said['text']!r}" in shown.err


def test_the_command_says_that_merge_writes_no_model(capsys):
    Path("run.yaml").write_text(f"{OURS}steps: 1\nmerge: true")
    assert main(["train", "-c", "run.yaml", "--quiet"]) == 0
    assert "pymlxc fuse --adapter out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("columns", "a=b=c", {"a": "b=c"}),
        ("columns", "a=b,a=b", {"a": "b"}),
        ("columns", "a=b,c=", {"a": "b", "c": ""}),
        ("valid", "0.25", 0.25),
        ("valid", "data", ["data"]),
    ],
)
def test_a_file_and_a_flag_read_the_data_inputs_alike(key, text, meant):
    assert gathered(f"{OURS}{key}: {text}").settings[key] == meant
    assert gathered(OURS, f"--{key} {text}").settings[key] == meant


@pytest.mark.parametrize("text", ["=x", "a", "a=b,a=c", "{'': x}"])
def test_a_file_and_a_flag_refuse_the_same_columns(text):
    with pytest.raises(ValueError, match="columns"):
        gathered(f"{OURS}columns: {text}")
    assert (
        main(["train", "--model", "model", "--data", "data", "--out", "o", "--columns", text]) == 2
    )


@pytest.mark.parametrize("command", CONFIGS)
def test_every_config_declares_the_batch_size_that_trackers_list(command):
    config = CONFIGS[command](batch_size=3)
    values = {name: getattr(holder, name) for holder, name, _ in declared(config)}
    assert values["batch_size"] == 3
