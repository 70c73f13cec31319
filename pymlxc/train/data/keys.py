"""The keys and column names that mean something in a row. Of several names, the first wins."""

from dataclasses import dataclass

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Shape:
    """A kind of row: the keys of its prompt, of parts that follow the prompt, and of its reply."""

    format: str
    prompt: Keys
    more: tuple[Keys, ...]
    response: Keys


RESPONSE_KEYS = (
    *("response", "completion", "output", "solution", "answer"),
    *("generated_solution", "canonical_solution", "target", "targets"),
)
REASONING_KEYS = (
    *("reasoning_content", "thinking", "reasoning", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot", "rationale"),
)
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_KEYS = ("tools", "functions")
#: Columns that a chat template takes as keywords, beside those in `chat_template_kwargs`.
TEMPLATE_KEYS = ("documents", "enable_thinking", "reasoning_effort")
TOKEN_KEYS = ("input_ids", "token_ids", "tokens", "ids")
MASK_KEYS = ("loss_mask", "mask", "assistant_masks", "completion_mask")
#: Whether a row's reply is a good one.
LABEL_KEYS = ("label", "kto_tag")
CHOSEN_KEYS = ("chosen", "chosen_response", "preferred_output", "chosen_messages")
REJECTED_KEYS = ("rejected", "rejected_response", "non_preferred_output", "rejected_messages")

_QUESTION = ("problem", "question", "query")
_CONTEXT = (("input",), ("context",))


def _shape(name: str, prompt: Keys, more: tuple[Keys, ...] = (), own: Keys = ()) -> Shape:
    """Every shape takes the others' names for the reply, after its own."""
    return Shape(name, prompt, more, tuple(dict.fromkeys(("completion", *own, *RESPONSE_KEYS))))


CHAT_SHAPES = (
    _shape("openai_messages", ("messages",)),
    _shape("sharegpt", ("conversations", "conversation")),
)
# go-mlx's shapes, in its order.
PAIR_SHAPES = (
    _shape("prompt_response", ("prompt",), _CONTEXT),
    _shape("alpaca", ("instruction",), (_QUESTION, *_CONTEXT), ("output",)),
    _shape("reasoning", _QUESTION, _CONTEXT, ("solution", "answer")),
    _shape("alpaca", ("input", "inputs"), (("context",),), ("output",)),
    _shape("prompt_response", ("text",)),
)
CHAT_KEYS = tuple(key for shape in CHAT_SHAPES for key in shape.prompt)
PROMPT_KEYS = tuple(key for shape in PAIR_SHAPES for key in shape.prompt)

#: Each of these makes a row on its own.
WHOLE_ROW_KEYS = frozenset(["text", "segments", "input_ids", "token_ids", "tokens", *CHAT_KEYS])
#: The names by which a table's header, or a list of rows in a document, is recognised.
KNOWN_KEYS = WHOLE_ROW_KEYS.union(PROMPT_KEYS, RESPONSE_KEYS, ("chosen", "rejected"))
ALL_KEYS = KNOWN_KEYS.union(
    *(REASONING_KEYS, SYSTEM_KEYS, TOOL_KEYS, TEMPLATE_KEYS, TOKEN_KEYS, MASK_KEYS),
    *(LABEL_KEYS, CHOSEN_KEYS, REJECTED_KEYS),
    ("context", "history", "chat_template_kwargs", "labels", "attention_mask", "expected_answer"),
)
ACCEPTED_FORMS = (
    "text; messages; conversations; prompt + response (or completion); "
    "instruction + input + output; question (or problem) + thinking + answer (or solution); "
    "input_ids + labels (or loss_mask). Give other names with --columns prompt=NAME,response=NAME"
)

_METADATA = frozenset(
    [
        *("id", "idx", "index", "uid", "uuid", "hash", "unnamed:_0", "__index_level_0__"),
        *("source", "dataset", "data_source", "subset", "split", "url", "license", "author"),
        *("category", "topic", "subject", "domain", "task", "type", "tags", "level", "difficulty"),
        *("language", "lang", "model", "model_name", "generator", "version", "meta", "metadata"),
        *("date", "timestamp", "created", "created_at", "updated_at", "length", "num_tokens"),
        "parallel_tool_calls",
    ]
)


def is_metadata(key: str) -> bool:
    """Whether a key describes a row or a message, and so is not missed in training."""
    return key in _METADATA or key.endswith(("_id", "_idx", "_index", "_url", "_source"))
