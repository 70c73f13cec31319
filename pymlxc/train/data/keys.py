"""The keys and column names that mean something in a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PairShape:
    """A row of a prompt and a response. Each part takes the first of its keys that has a value."""

    format: str
    prompt: tuple[str, ...]
    context: tuple[str, ...]
    thinking: tuple[str, ...]
    response: tuple[str, ...]


CONTEXT_KEYS = ("input", "context")
_THINKING = ("thinking", "reasoning")
_RESPONSES = ("response", "completion", "output", "solution", "answer")

# go-mlx's shapes in its order. Each also takes the others' names for the response, after its own.
PAIR_SHAPES = (
    PairShape("prompt_response", ("prompt",), (), (), _RESPONSES),
    PairShape("alpaca", ("instruction",), CONTEXT_KEYS, (), ("output", *_RESPONSES)),
    PairShape(
        "reasoning",
        ("problem", "question"),
        CONTEXT_KEYS,
        _THINKING,
        ("solution", "answer", *_RESPONSES),
    ),
    PairShape("alpaca", ("input",), ("context",), (), ("output", *_RESPONSES)),
)
CHAT_FORMATS = {"messages": "openai_messages", "conversations": "sharegpt"}
TOKEN_KEYS = ("input_ids", "token_ids", "tokens", "ids")
MASK_KEYS = ("loss_mask", "mask", "assistant_masks", "completion_mask")

#: Each of these makes a row on its own.
WHOLE_ROW_KEYS = frozenset(["text", "input_ids", "token_ids", "tokens", *CHAT_FORMATS])
KNOWN_KEYS = WHOLE_ROW_KEYS.union(_RESPONSES, *(shape.prompt for shape in PAIR_SHAPES))
ACCEPTED_FORMS = (
    "text; messages; conversations; prompt + response (or completion); "
    "instruction + input + output; question (or problem) + thinking + answer (or solution); "
    "input_ids + labels (or loss_mask)"
)
