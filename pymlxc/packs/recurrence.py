"""The sizes of the mixers that keep a running state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecurrenceConfig:
    """A short convolution, and the heads of the delta rule if one follows it."""

    taps: int
    bias: bool = False
    key_heads: int = 0
    key_dim: int = 0
    value_heads: int = 0
    value_dim: int = 0
    by_key_head: bool = False  # two projections, whose rows are grouped by key head, and not four

    @property
    def group_widths(self) -> tuple[int, ...]:
        """How much of q, k, v and z belongs to each key head."""
        values = self.value_heads // self.key_heads * self.value_dim
        return self.key_dim, self.key_dim, values, values

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return self.key_heads * sum(self.group_widths[:3])

    def projections(self) -> list[tuple[str, int]]:
        """The name and width of each projection of a delta net's input."""
        heads, gate = self.value_heads, self.value_heads * self.value_dim
        widths = {"qkv": self.channels, "z": gate, "b": heads, "a": heads}
        if self.by_key_head:
            widths = {"qkvz": self.channels + gate, "ba": 2 * heads}
        return [(f"in_proj_{part}", width) for part, width in widths.items()]
