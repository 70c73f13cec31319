"""Each flag reaches its own field of the config that the command hands to the library."""

from operator import attrgetter
from unittest.mock import Mock

import pytest

from pymlxc import GenerateConfig
from pymlxc.cli.main import main
from support.fixtures import pack  # noqa: F401

RUN = {
    "--rank 3": ("lora.rank", 3),
    "--alpha 5": ("lora.alpha", 5),
    "--targets k_proj,o_proj": ("lora.target_keys", ["k_proj", "o_proj"]),
    "--dropout 0.1": ("lora.dropout", 0.1),
    "--steps 7": ("max_steps", 7),
    "--grad-accum 8": ("gradient_accumulation_steps", 8),
    "--seed 9": ("seed", 9),
    "--lr 0.2": ("adamw.learning_rate", 0.2),
    "--weight-decay 0.3": ("adamw.weight_decay", 0.3),
    "--schedule cosine": ("schedule", "cosine"),
    "--warmup 2": ("warmup_steps", 2),
    "--final-lr-ratio 0.4": ("final_lr_ratio", 0.4),
    "--max-grad-norm 0.5": ("max_grad_norm", 0.5),
    "--eval-every 10": ("eval_every", 10),
    "--patience 11": ("patience", 11),
    "--save-every 12": ("checkpoint_every", 12),
    "--keep-checkpoints 13": ("keep_checkpoints", 13),
    "--distributed off": ("distributed", "off"),
    "--distributed-timeout 14": ("distributed_timeout", 14),
    "--batch-size 15": ("batch_size", 15),
}
ROWS = {"--max-seq-len 16": ("max_seq_len", 16)}
DISTILL = {
    "--loss soft_cross_entropy": ("loss", "soft_cross_entropy"),
    "--temperature 0.6": ("temperature", 0.6),
    "--hard-label-weight 0.7": ("hard_label_weight", 0.7),
    "--top-k 17": ("teacher_top_k", 17),
    "--teacher-cache-mb 18": ("teacher_cache_bytes", 18 << 20),
}
GRPO = {
    "--reward-weight 0.9": ("reward_weights", [0.9]),
    "--group-size 16": ("group_size", 16),
    "--max-tokens 17": ("max_tokens", 17),
    "--temperature 0.6": ("temperature", 0.6),
    "--kl 0.7": ("kl_coefficient", 0.7),
    "--clip 0.8": ("clip_epsilon", 0.8),
    "--updates-per-step 18": ("updates_per_step", 18),
    "--as-chat": ("chat", True),
}
COMMANDS = {
    "train": ("sft.train_sft", "", RUN | ROWS),
    "distill": ("distill.run_distillation", "--teacher model", RUN | ROWS | DISTILL),
    "grpo": ("grpo.train_grpo", "--reward exact_answer", RUN | GRPO),
}
SWITCHES = {
    "--grad-checkpoint": "gradient_checkpointing",
    "--no-shuffle": "shuffle",
    "--keep-best": "keep_best",
    "--resume": "resume",
    "--pack": "sequence_packing",
    "--no-eos": "no_eos",
    "--group-by-length": "group_by_length",
}


class Called(BaseException):
    """Ends a command where it calls the library."""


@pytest.fixture
def call(pack, tmp_path, monkeypatch):  # noqa: F811
    """Runs a command up to a function, and gives that function's arguments."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(pack())
    for split in ("train", "valid"):
        row = f'{{"prompt": "{split} é", "response": "4"}}'
        (tmp_path / f"{split}.jsonl").write_text(row, encoding="cp1252")

    def call(function, command):
        monkeypatch.setattr(function, stub := Mock(side_effect=Called))
        with pytest.raises(Called):
            main([*command.split(), "--model", "model"])
        return stub.call_args

    return call


def training_call(call, command, *flags):
    function, own, _ = COMMANDS[command]
    line = f"{command} {own} --data . --valid . --encoding cp1252 --out out {' '.join(flags)}"
    return call(f"pymlxc.api.{function}", line)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_training_command(call, command):
    table = COMMANDS[command][2]
    (_, data, config), keywords = training_call(call, command, *table)
    expected = dict(table.values())
    assert {name: attrgetter(name)(config) for name in expected} == expected
    assert [row.prompt for row in (*data, *keywords["valid"])] == ["train é", "valid é"]
    assert keywords["progress"]


@pytest.mark.parametrize(("flag", "name"), SWITCHES.items())
def test_a_switch_changes_one_field(call, flag, name):
    plain, switched = (vars(training_call(call, "train", given).args[2]) for given in ("", flag))
    assert [key for key in plain if plain[key] != switched[key]] == [name]


@pytest.mark.parametrize(("form", "method"), [("", "chat_stream"), ("--raw", "generate_stream")])
def test_generate(call, form, method):
    flags = "--max-tokens 7 --temperature 0.6 --top-k 8 --top-p 0.7 --min-p 0.1"
    line = f"generate --prompt hi {form} {flags} --repeat-penalty 1.5 --seed 9"
    config = GenerateConfig(**call(f"pymlxc.Model.{method}", line).kwargs)
    assert config == GenerateConfig(7, 0.6, 8, 0.7, 0.1, repeat_penalty=1.5, seed=9)


def test_eval(call):
    line = "eval --data . --encoding cp1252 --max-samples 7 --batch-size 8 --max-seq-len 9"
    (_, data, config), keywords = call("pymlxc.api.eval.run_model_eval", line)
    assert (config.max_samples, config.batch_size, config.max_seq_len) == (7, 8, 9)
    assert [row.prompt for row in data] == ["valid é"] and keywords["progress"]


def test_a_system_message_is_never_dropped_for_want_of_a_template(call, monkeypatch):
    monkeypatch.setattr("pymlxc.Tokenizer.has_chat_template", False, raising=False)
    (messages,) = call("pymlxc.Model.chat_stream", "generate --prompt hi --system brief").args
    assert [message["content"] for message in messages] == ["brief", "hi"]
