"""The teacher's side of distillation: which ids it shares, and what it says about each row."""

import hashlib
import warnings
from collections.abc import Sequence

import numpy as np

from pymlxc import core as mx
from pymlxc.common.array_store import Arrays, ArrayStore
from pymlxc.core import Array, kernels
from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.packs.layout import TOKENIZER_FILE
from pymlxc.train.data.rows import target_count
from pymlxc.train.loop.precision import as_teacher
from pymlxc.train.methods.distill.settings import DistillSettings
from pymlxc.train.methods.distill.soft_loss import log_probabilities, lumped, top_ids
from pymlxc.tuning.lora import LoRA


def _hashed_order(name: str) -> tuple[int, int]:
    """Checkpoints hold the teacher's hash, so it must not follow the order of loading."""
    _, _, layer, *_, module = name.split(".")
    first = {"q_proj": 0, "o_proj": 1, "k_proj": 2, "v_proj": 3}
    return int(layer), first.get(module, len(first))


def shared_vocab(teacher: Decoder, student: Decoder) -> int:
    """How many ids mean the same to both models. Heads may be padded beyond them."""
    heads = min(teacher.config.vocab_size, student.config.vocab_size)
    present = [
        model.has_tokenizer if model.root.is_file() else (model.root / TOKENIZER_FILE).exists()
        for model in (teacher, student)
    ]
    if not all(present):
        if any(present):
            warnings.warn(
                f"only one model has a {TOKENIZER_FILE}, so their token ids cannot be compared",
                stacklevel=2,
            )
        return heads
    taught, learnt = teacher.tokenizer().vocabulary(), student.tokenizer().vocabulary()
    if taught != learnt:
        token, _ = min(taught.items() ^ learnt.items(), key=lambda entry: entry[::-1])
        raise ValueError(
            f"the teacher and the student have different token maps: {token!r} is "
            f"{taught.get(token, 'absent')} for the teacher and {learnt.get(token, 'absent')} "
            "for the student; distillation needs two models with the same tokenizer"
        )
    return min(heads, teacher.tokenizer().vocab_size)


class Teacher:
    """Gives a row's soft targets, from the cache when it can.

    With top-k they are `[log-probabilities [n, k + 1], ids [n, k]]`. Otherwise they are
    `[hidden [n, H]]`, the head's inputs: the full logits in a small part of their size.
    """

    def __init__(self, decoder: Decoder, student: Decoder, config: DistillSettings) -> None:
        self.decoder = decoder
        self.vocab = shared_vocab(decoder, student)
        self.cache = ArrayStore(config.teacher_cache_bytes)
        self._temperature = config.temperature
        self._top_k = config.teacher_top_k if config.teacher_top_k < self.vocab else 0
        with mx.using_device(student.device):
            self.chunk_rows = max(1, kernels.choices().teacher_logits // self.vocab)

    def targets(
        self, rows: Sequence[TokenRow], size: int, exact: bool, cached: bool = True
    ) -> tuple[list[Array], int]:
        """The rows' targets, padded to `size` positions, and how many rows the cache held."""
        top_k, cache = 0 if exact else self._top_k, self.cache if cached else ArrayStore(0)
        found, hits = [], 0
        for row in rows:
            key = (top_k, hashlib.sha256(row.ids.tobytes() + row.weights.tobytes()).digest())
            arrays = cache.get(key)
            hits += arrays is not None
            if arrays is None:
                arrays = self._ask(row, top_k)
                cache.put(key, arrays)
            found.append(arrays)
        joined = [np.concatenate(parts) for parts in zip(*found, strict=True)]
        padded = [np.pad(part, ((0, size - len(part)), (0, 0)), "edge") for part in joined]
        return [mx.from_numpy(part) for part in padded], hits

    def cache_size(self, targets: int, exact_targets: int) -> int:
        """The bytes that the cache comes to hold for so many targets."""
        whole = self.decoder.config.hidden_size
        values = targets * (2 * self._top_k + 1 if self._top_k else whole) + exact_targets * whole
        return min(4 * values, self.cache.max_bytes)

    def log_probabilities(self, hidden: Array) -> Array:
        """hidden [n, H] -> [n, vocab] at the temperature."""
        with as_teacher(self.decoder):
            logits = self.decoder.logits(hidden.astype(self.decoder.dtype))
        return log_probabilities(logits, self.vocab, self._temperature)

    def fingerprint(self, adapter: LoRA | None) -> str:
        """A hash of the teacher's adapter and of a few weights in each of its layers."""
        layers = self.decoder.projections
        arrays = [layers[name].weight[0, :16] for name in sorted(layers, key=_hashed_order)]
        arrays += adapter.values() if adapter else []
        scale = adapter and adapter.settings().alpha / adapter.settings().rank
        digest = hashlib.sha256(repr(scale).encode())
        for array in arrays:
            digest.update(array.astype(mx.DTYPE_FLOAT32).numpy().tobytes())
        return digest.hexdigest()

    def _ask(self, row: TokenRow, top_k: int) -> Arrays:
        # A row's last bits depend on its neighbours in a batch. Alone, it gives the same targets
        # whenever it is asked, so a run that resumes with an empty cache is still exact.
        count = target_count(row)
        with mx.using_device(self.decoder.device), as_teacher(self.decoder):
            hidden = self.decoder.hidden_states(self.decoder.make_batch([row]))
            if not top_k:
                return (hidden.astype(mx.DTYPE_FLOAT32).numpy()[:count].copy(),)
            chunks = []
            for start in range(0, count, self.chunk_rows):
                log_probs = self.log_probabilities(hidden[start : start + self.chunk_rows])
                ids = top_ids(log_probs, top_k)
                chunks.append((lumped(log_probs, ids).numpy(), ids.numpy()))
        return tuple(np.concatenate(parts)[:count].copy() for parts in zip(*chunks, strict=True))
