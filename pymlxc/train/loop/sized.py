"""What a memory limit chose, and what a dry run found."""

from dataclasses import dataclass


@dataclass
class MemoryChoice:
    """How a run keeps within `limit` bytes. With `splits`, some batches are computed in parts."""

    limit: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    splits: bool = False

    def __str__(self) -> str:
        parts = f"micro-batches of up to {self.micro_batch_tokens:,} tokens"
        checkpointing = "with" if self.gradient_checkpointing else "without"
        return f"{parts if self.splits else 'whole batches'}, {checkpointing} checkpointing"


@dataclass
class RunEstimate:
    """What the steps that a run has left would take. Sizes are in bytes.

    Args:
        trainable_parameters: The numbers that the run changes.
        steps: Optimiser steps still to come.
        samples, tokens, target_tokens: What those steps train on. The targets are the tokens in
            the loss. GRPO's tokens are those of completions that all reach `max_tokens`.
        validations: How often the run validates, the baseline included.
        peak_memory: The most in MLX's arrays at once, as a run reports it.
        needed_memory: What a memory limit counts. On a CPU that is the whole process.
        available_memory: What the device has for that, or the limit if that is lower.
        fits: Whether the worst batch fits. If not, the sizes are extrapolated from smaller
            batches, the times are None, and `advice` says what to change.
        expected_seconds: The whole run, without loading and saving.
        validation_seconds: The part of that spent validating.
    """

    trainable_parameters: int
    steps: int
    samples: int
    tokens: int
    target_tokens: int
    validations: int
    peak_memory: int
    needed_memory: int
    available_memory: int
    fits: bool = True
    expected_seconds: float | None = None
    validation_seconds: float | None = None
    advice: str = ""
