"""Token ids and loss masks against transformers, on a real model's tokenizer and template."""

import pytest

from pymlxc.api.data import load_dataset
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.tokenizer import load_tokenizer
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.rows import encode_samples
from support.chats import chat

transformers = pytest.importorskip("transformers")

# transformers finds replies only where a template marks them, so this ChatML does.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def root():
    return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    "turns",
    [
        ("Say yes", "yes"),
        ("assistant", "assistant", "user\nassistant", "user"),
        ("Traduis: café", "日本語 🙂 naïve", "More", "def f():\n    return  1\n\n# done"),
    ],
)
def test_ids_and_masks_equal_those_of_transformers(root, turns):
    row = chat(*turns, system="Be brief.")
    # This class runs tokenizer.json as it is, where AutoTokenizer drops its rule for digits.
    peer = transformers.PreTrainedTokenizerFast.from_pretrained(root)
    ids = peer.apply_chat_template(row["messages"], return_dict=True)["input_ids"]
    marked = peer.apply_chat_template(
        row["messages"], chat_template=MARKED, return_dict=True, return_assistant_tokens_mask=True
    )
    assert marked["input_ids"] == ids
    (ours,) = SampleEncoder(load_tokenizer(root)).encode(*load_dataset([row]))
    # Ours stops at the last target, before the template's final newline.
    assert ours.ids.tolist() == ids[:-1]
    assert ours.weights.tolist() == marked["assistant_masks"][:-1]


def test_wikisql_has_the_reference_number_of_targets(root, shared):
    samples = list(load_dataset(shared / "data" / "wikisql", split="valid"))
    report = encode_samples(samples, SampleEncoder(load_tokenizer(root))).report
    assert (report.rows, report.target_tokens) == (100, 3209)
