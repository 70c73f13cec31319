"""Scored answers: their prompts, their figures, and the file that keeps them."""

import json
import threading
from itertools import pairwise

import pytest

import pymlxc as mlx
from pymlxc.common.cancel import Cancelled
from pymlxc.generation.thoughts import split_thought
from support import chats, tiny
from support.chats import chat, echo_chats
from support.decoding import active_adapter, chain_model
from support.real_templates import TOOLS

pytestmark = pytest.mark.filterwarnings("ignore:.*--max-tokens")


def evaluate(model, rows, metrics=("exact_match",), max_tokens=6, **settings):
    return mlx.run_model_eval(model, rows, metrics=metrics, max_tokens=max_tokens, **settings)


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def saying(folder, text, template=tiny.CHAT_TEMPLATE):
    """A model that follows a line end with `text`, whose tokens must all differ, and stops."""
    tokenizer = chats.make_tokenizer(folder)
    ids = [*tokenizer.encode("\n"), *tokenizer.encode(text), tiny.END_OF_TURN]
    chain_model(folder, dict(pairwise(ids)))
    chats.make_tokenizer(folder, template)
    return mlx.load_model(folder)


@pytest.fixture(scope="module")
def says_ab(tmp_path_factory):
    return saying(tmp_path_factory.mktemp("ab"), "Ab")


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3_5", "lfm2"])
def test_batched_answers_are_those_of_one_chat_at_a_time(pack, architecture):
    model = mlx.load_model(pack(architecture))
    rows = [*echo_chats(4), chat("a", "b", "and then?", "c", system="Be brief. " * 3)]
    seen = {}

    def note(context):
        seen[context.sample.origin] = context.rollout.token_ids
        return 0

    evaluate(model, rows, [note], generation_batch_size=3)
    for number, row in enumerate(rows, 1):
        alone = [token.id for token in model.chat_stream(row["messages"][:-1], max_tokens=6)]
        assert [t for t in seen[f"row {number}"] if t not in model.internal().stop_ids] == alone


_THINKING = tiny.CHAT_TEMPLATE.replace("{% for", "{{ mood }}{% for", 1)


@pytest.mark.filterwarnings("ignore:.*the chat template does not")
@pytest.mark.parametrize(
    "template",
    [*chats.TEMPLATES.values(), chats.FORGETFUL, chats.WITH_TOOLS, _THINKING],
    ids=[*chats.TEMPLATES, "forgetful", "tools", "variables"],
)
def test_the_prompt_is_the_one_that_chat_sends(template, tmp_path):
    chats.make_tokenizer(tiny.make_model(tmp_path), template)
    model, row = mlx.load_model(tmp_path), chat("one", "two", "three", "four", system="Be brief")
    row["messages"][2]["reasoning_content"] = "Hm."
    variables = {"tools": TOOLS} if "tools" in template else {}
    row |= {**variables, "chat_template_kwargs": {"mood": "glad"}}
    (got,) = evaluate(model, [row], max_tokens=1).answers.predictions
    tokenizer = model.internal().tokenizer()
    sent = tokenizer.render_prompt(row["messages"][:-1], mood="glad", **variables)
    assert got.prompt == sent
    assert (got.question, got.reference) == ("three", "four")


def test_each_built_in_metric_has_its_own_rule(says_ab):
    rows = [chat("?", reply) for reply in ("Ab", " Ab\n", "ab", "b", "So:\nAnswer: AB", "c")]
    names = ["exact_match", "contains", "exact_answer", "contains_answer"]
    answers = evaluate(says_ab, rows, names).answers
    got = {name: [each.scores[name] for each in answers.predictions] for name in names}
    assert got == {
        "exact_match": [1, 1, 0, 0, 0, 0],
        "contains": [1, 1, 0, 1, 0, 0],
        "exact_answer": [1, 1, 1, 0, 1, 0],
        "contains_answer": [1, 1, 1, 1, 1, 0],
    }
    assert answers.scores == {name: pytest.approx(sum(got[name]) / 6) for name in names}
    assert (answers.scored, answers.unscored, answers.cut_short) == (6, 0, 0)


def test_a_thought_is_not_compared(tmp_path):
    model = saying(tmp_path, "Ab", chats.FORGETFUL)
    row = chat("?", "Ab")
    row["messages"][1]["reasoning_content"] = "Let me see."
    report = evaluate(
        model, [row], {"same": "exact_match", "why": lambda c: len(c.sample.reasoning)}
    )
    assert report.answers.scores == {"same": 1, "why": len("Let me see.")}


@pytest.mark.parametrize(
    ("text", "prompt", "parts"),
    [
        ("<think>\nso\n</think>\n\nyes", "", ("so", "yes")),
        ("so</think>yes", "assistant\n<think>\n", ("so", "yes")),
        ("<think>never closed", "", ("never closed", "")),
        ("yes <think>x</think>", "", ("", "yes <think>x</think>")),
        ("<|channel|>final<|message|>yes", "", ("", "yes")),
        ("<|START_RESPONSE|>yes", "", ("", "yes")),
        ("<|START_THINKING|>so<|END_THINKING|><|START_RESPONSE|>yes", "", ("so", "yes")),
    ],
)
def test_a_thought_is_told_from_the_reply(text, prompt, parts):
    assert split_thought(text, prompt) == parts


def test_an_answer_on_the_line_that_ends_a_thought_is_exact():
    text, sample = "<think>so</think>Answer: 4", mlx.GRPOSample(expected_answer="4")
    rollout = mlx.GRPORollout(text, answer=text, reply=split_thought(text)[1])
    assert mlx.grpo_reward_exact_answer()(mlx.GRPORewardContext(sample, rollout)).score == 1


def test_own_metrics_score_prompts_alone(says_ab):
    rows = [{"prompt": "x\n", "wanted": "Ab"}, {**chat("y"), "wanted": "c"}]

    def right(context):
        assert context.sample.reference_answer == context.sample.expected_answer == ""
        return context.rollout.reply == context.sample.meta["wanted"]

    with pytest.warns(mlx.DataWarning, match="2 of 2 samples have no reply"):
        report = evaluate(says_ab, rows, [right])
    sent = ["x\n", "<|im_start|>user\ny<|im_end|>\n<|im_start|>assistant\n"]
    assert [each.prompt for each in report.answers.predictions] == sent
    assert (report.answers.scores, report.metrics.tokens) == ({"right": 0.5}, 0)
    with pytest.raises(mlx.DataError, match="fit none of the forms"):
        evaluate(says_ab, rows, [right, "exact_match"])


@pytest.mark.filterwarnings("ignore")
def test_prompts_alone_leave_the_loss_of_the_other_rows(says_ab):
    report = evaluate(says_ab, [chat("?", "Ab"), chat("?"), chat("?", "")], [lambda _: 1])
    assert report.metrics.loss == mlx.run_model_eval(says_ab, [chat("?", "Ab")]).metrics.loss
    assert [bool(each.skipped) for each in report.answers.predictions] == [False, False, True]


def test_only_a_cut_answer_is_all_thought_when_the_prompt_opens_one(tmp_path):
    model = saying(tmp_path, "Ab", chats.TEMPLATES["longer_cue"])
    for limit, expected in ((6, ("", "Ab", 1)), (2, ("Ab", "", 0))):
        (got,) = evaluate(model, [chat("?", "Ab")], max_tokens=limit).answers.predictions
        assert (got.thought, got.prediction, got.scores["exact_match"]) == expected


def test_a_metric_sees_what_a_reward_sees_in_grpo(says_ab):
    rows, seen = [{**chat("?", "Sum.\n#### 4"), "Tests": [1, 2], "level": 3}], []

    def note(context):
        seen.append((context.sample, context.rollout.text, context.rollout.token_ids))
        return 0

    evaluate(says_ab, rows, [note])
    config = mlx.GRPOConfig(reward_funcs=[note], max_tokens=6)
    mlx.mean_grpo_reward(says_ab, rows, config, greedy=True)
    assert seen[0] == seen[1] and seen[0][0].meta == {"tests": "[1, 2]", "level": "3"}


@pytest.mark.filterwarnings("ignore")
def test_plain_pairs_and_token_rows_are_continued_as_they_are(says_ab):
    ids = says_ab.tokenizer().encode("x\nAb")
    rows = [
        {"prompt": "x\n", "completion": "Ab"},
        {"input_ids": ids, "loss_mask": [0, 0] + [1] * (len(ids) - 2)},
    ]
    found = evaluate(says_ab, rows).answers.predictions
    assert [(each.prompt, each.scores["exact_match"]) for each in found] == [("x\n", 1)] * 2


def test_rows_that_are_not_scored_or_are_cut_are_counted_and_told(says_ab):
    rows = [chat("?", "Ab"), {"text": "no prompt"}, chat("?"), chat("x y " * 9000, "Ab")]
    with pytest.warns(UserWarning) as caught:
        answers = evaluate(says_ab, rows, max_tokens=1).answers
    assert (answers.scored, answers.unscored, answers.cut_short) == (1, 3, 1)
    told = "\n".join(str(each.message) for each in caught)
    for notice in (
        "raise --max-tokens (row 1)",
        "an answer that --max-tokens 1 cut (row 1)",
        "not scored, being one text, with no prompt before a reply (row 2)",
        "not scored, having no reply to compare with (row 3)",
        "not scored, being longer than the context",
    ):
        assert notice in told
    with pytest.raises(ValueError, match="no sample can be scored: 1 of 1 samples"):
        evaluate(says_ab, rows[1:2])


def test_the_base_is_the_model_without_its_adapter(model, tmp_path):
    rows, path = echo_chats(3), tmp_path / "answers.jsonl"
    before = evaluate(model, rows)
    active_adapter(model)
    after = evaluate(model, rows)
    both = evaluate(model, rows, compare_base=True, predictions_path=path)
    assert (both.base.metrics, both.base.answers) == (before.metrics, before.answers)
    assert (both.metrics, both.answers) == (after.metrics, after.answers) and after != before
    assert evaluate(model, rows).answers == after.answers
    for key, report in (("prediction", after), ("base_prediction", before)):
        assert [row[key] for row in lines(path)] == [
            each.prediction for each in report.answers.predictions
        ]


def test_the_predictions_follow_the_rows_and_name_their_lines(says_ab, tmp_path):
    data, path = tmp_path / "rows.jsonl", tmp_path / "new" / "answers.jsonl"
    data.write_text(f"{json.dumps(chat('a long one', 'é'))}\n\n{json.dumps(chat('?', 'Ab'))}\n")
    for _ in range(2):
        evaluate(says_ab, data, predictions_path=path, generation_batch_size=1)
    first, second = lines(path)
    assert (first["line"], first["reference"], first["scores"]) == (1, "é", {"exact_match": 0})
    assert second.pop("origin").startswith(f"{data}, line 3")
    assert second == {
        "version": 1,
        "row": 2,
        "line": 3,
        "prompt": "<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n",
        "reference": "Ab",
        "prediction": "Ab",
        "scores": {"exact_match": 1},
        "finish_reason": "stop",
    }


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, mlx.GRPORewardError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_the_answers_so_far_outlive_a_failure(model, tmp_path, raised, seen):
    def second_fails(context):
        if context.sample.origin == "row 2":
            raise raised
        return 1

    path, adapter = tmp_path / "answers.jsonl", active_adapter(model)
    settings = {"predictions_path": path, "generation_batch_size": 1, "compare_base": True}
    with pytest.raises(seen), pytest.warns(UserWarning, match=r"answers so far \(2\) are in"):
        evaluate(model, echo_chats(3), [second_fails], **settings)
    got = [(row["prediction"] is None, row["scores"], row.get("skipped")) for row in lines(path)]
    assert got == [(False, {"second_fails": 1}, None), (False, {}, None), (True, {}, "not reached")]
    assert model.internal().adapter is adapter


def test_an_earlier_file_stays_when_nothing_was_answered(says_ab, tmp_path, monkeypatch):
    path, cancel = tmp_path / "answers.jsonl", threading.Event()
    evaluate(says_ab, echo_chats(2), predictions_path=path)
    earlier, probe = path.read_bytes(), lambda _: cancel.set() or mlx.EvalQualityCheck()
    probes = [mlx.EvalQualityProbe("after the loss", probe)]
    with pytest.raises(Cancelled):
        evaluate(
            says_ab, echo_chats(2), predictions_path=path, cancel=cancel, quality_probes=probes
        )
    assert path.read_bytes() == earlier


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": "exact_match"}, "must be a list"),
        ({"metrics": ["bleu"]}, "unknown metric 'bleu'; choose from exact_match"),
        ({"metrics": ["contains"] * 2}, "two metrics are called contains"),
        ({"metrics": [lambda _: "yes"]}, "the metric .* row 1 .* returned 'yes'"),
        ({"metrics": [], "predictions_path": "p"}, "needs metrics"),
        ({"compare_base": True}, "the model has none"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_settings_are_named(says_ab, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(says_ab, echo_chats(1), **settings)


def test_batched_generation_takes_chats_beside_prompts(tmp_path):
    chats.make_tokenizer(tiny.make_model(tmp_path), _THINKING)
    model, settings = mlx.load_model(tmp_path), {"max_tokens": 5, "template": {"mood": "glad"}}
    long, short = chat("one", "two", "three")["messages"], [mlx.Message("user", "hi")]
    results = model.batch_generate([long, "plain", short, long[0]], **settings)
    assert [each.text for each in results[:3]] == [
        model.chat(long, **settings),
        model.generate("plain", max_tokens=5),
        model.chat(short, **settings),
    ]
    assert "a list of messages" in str(results[3].err)
    with pytest.raises(ValueError, match="none of the prompts is one"):
        model.batch_generate(["plain"], **settings)


TESTED = {"prompt": "a b", "input": "SECRET", "context": "HINT", "answer": "b"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("row", [TESTED, TESTED | {"system": "Be brief."}])
def test_a_grpo_adapter_is_asked_what_its_run_asked(pack, tmp_path, row, as_chat):
    seen, model = [], mlx.load_model(pack("llama"))

    def note(context):
        seen.append((context.sample.prompt, context.sample.messages, context.sample.meta))
        return context.index

    settings = {"reward_funcs": [note], "max_tokens": 2, "chat": as_chat}
    mlx.train_grpo(model, [row], checkpoint_dir=tmp_path, **settings)
    asked, tuned = seen.pop(), mlx.load_model(pack("llama"), adapter_path=tmp_path)
    report = evaluate(tuned, [row, row], [note], max_samples=1)
    assert seen[-1][::2] == asked[::2] and seen[-1][2]["input"] == "SECRET"
    turns = asked[1] or chat("a b")["messages"] * as_chat
    sent = tuned.internal().tokenizer().render_prompt(turns) if turns else "a b"
    assert report.answers.predictions[0].prompt == sent
    shown = {key: row[key] for key in row.keys() - {"input", "context"}}
    assert report.metrics.loss == evaluate(tuned, [shown]).metrics.loss


def test_a_metric_reads_an_input_that_is_in_the_prompt_too(pack, tmp_path):
    mlx.train_sft(mlx.load_model(pack("llama")), [chat("a", "b")], checkpoint_dir=tmp_path)
    tuned = mlx.load_model(pack("llama"), adapter_path=tmp_path)
    with pytest.warns(mlx.DataWarning, match="as plain text"):
        answers = evaluate(tuned, [TESTED], [lambda c: c.sample.meta["input"] == "SECRET"]).answers
    (got,) = answers.predictions
    assert (got.prompt, *got.scores.values()) == ("a b\n\nSECRET\n\nHINT", 1)
