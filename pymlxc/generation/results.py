"""The values that go into and come out of generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.records import DURATION, untagged


@dataclass
class Message:
    """One turn of a conversation."""

    role: str = ""
    content: str = ""


ChatMessage = Message
Messages = Sequence[Message | Mapping[str, Any]]
Prompt = str | Sequence[int]


@dataclass
class Token:
    """A generated token and the text that it completes, which is empty within a character."""

    id: int = 0
    text: str = ""

    @property
    def value(self) -> str:
        """Another name for `text`."""
        return self.text


@untagged
@dataclass
class Metrics:
    """The counts and times of one generation. Durations are in seconds."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefill_duration: float = field(default=0.0, metadata=DURATION)
    decode_duration: float = field(default=0.0, metadata=DURATION)
    total_duration: float = field(default=0.0, metadata=DURATION)
    prefill_tokens_per_sec: float = 0.0
    decode_tokens_per_sec: float = 0.0
    peak_memory_bytes: int = 0
    active_memory_bytes: int = 0


@dataclass
class ClassifyResult:
    """The token that follows one prompt, with the logits of all tokens if they were asked for."""

    token: Token = field(default_factory=Token)
    logits: list[float] = field(default_factory=list)


@dataclass
class BatchResult:
    """One prompt's continuation, or the error that kept it out of the batch."""

    tokens: list[Token] = field(default_factory=list)
    err: Exception | None = None

    @property
    def text(self) -> str:
        """The tokens' text."""
        return "".join(token.text for token in self.tokens)


@dataclass(eq=False)
class AttentionSnapshot:
    """Keys and queries after their rotation: `keys[layer][head]` is flat [seq_len * head_dim].

    `num_heads` and `head_dim` are the first layer's; Gemma 4's global layers differ.
    """

    num_layers: int = 0
    num_heads: int = 0
    seq_len: int = 0
    head_dim: int = 0
    num_query_heads: int = 0
    keys: list[list[NDArray[np.float32]]] = field(default_factory=list)
    queries: list[list[NDArray[np.float32]]] = field(default_factory=list)
    architecture: str = ""

    def has_queries(self) -> bool:
        """Whether the snapshot holds queries as well as keys."""
        return bool(self.queries)


AttentionResult = AttentionSnapshot
