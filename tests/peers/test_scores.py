"""Scored answers against transformers' own chat template and greedy decoding, row by row."""

import pytest
import torch
import transformers

import pymlxc as mlx
from support import tiny
from support.chats import chat, echo_chats


@pytest.mark.filterwarnings("ignore:.*--max-tokens")
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_batched_answers_match(architecture, tmp_path):
    folder = tiny.make_model(tmp_path, architecture)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model, found = mlx.load_model(folder), {}
    rows = [chat("a", "b", "and then?", "c", system="Be brief"), *echo_chats(4)]

    def note(context):
        found[context.sample.origin] = context.rollout.token_ids
        return 0

    report = mlx.run_model_eval(model, rows, metrics=[note], max_tokens=10, generation_batch_size=3)
    for row, ours in zip(rows, report.answers.predictions, strict=True):
        sent = tokenizer.apply_chat_template(
            row["messages"][:-1], add_generation_prompt=True, return_tensors="pt"
        )
        stops, length = sorted(model.internal().stop_ids), sent["input_ids"].shape[1]
        ids = theirs.generate(**sent, max_new_tokens=10, do_sample=False, eos_token_id=stops)[0]
        assert ours.prompt == tokenizer.decode(ids[:length])
        assert found[ours.origin] == ids[length:].tolist()
