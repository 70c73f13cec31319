"""The one decoder, which a `DecoderConfig` turns into any supported architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.common.extras import MissingExtraError
from pymlxc.core import Array, kernels
from pymlxc.core.head_start import offer_head_start
from pymlxc.core.trace import is_traced
from pymlxc.models.attention import Attention
from pymlxc.models.batch import (
    Layout,
    ShiftedRow,
    TokenBatch,
    TokenRow,
    checked_ids,
    make_shifted_batch,
    shifted,
)
from pymlxc.models.feed_forward import LayerInputs
from pymlxc.models.layer import Layer
from pymlxc.models.mixer import State, offering
from pymlxc.models.positions import Long, Positions
from pymlxc.models.span import Span
from pymlxc.models.weights import WeightReader
from pymlxc.nn import Cache, Embedding, Linear
from pymlxc.nn.attention import take_tokens
from pymlxc.nn.loss import linear_cross_entropy, linear_token_cross_entropy
from pymlxc.nn.site import Site
from pymlxc.packs.config import DecoderConfig, generation_eos_ids
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.packs.tokenizer_files import TokenizerFiles


class Decoder:
    """A loaded text model."""

    def __init__(
        self, root: Path, config: DecoderConfig, weights: WeightReader, context_limit: int = 0
    ) -> None:
        self.root, self.config = root, config
        self.name = str(root)  # the folder or Hub name by which saved adapters refer to the model
        self.device, self.dtype = mx.default_device(), weights.dtype
        self.context_limit = context_limit  # above 0, generation sees only this many positions
        self.logit_softcap = config.logit_softcap
        self.carried: TokenizerFiles = {}
        self.merged_carried: TokenizerFiles = {}  # what an adapter left when it was merged

        hidden = config.hidden_size
        self.embedding = weights.embedding("model.embed_tokens", config.vocab_size, hidden)
        self.layer_inputs = LayerInputs(weights, config) if config.per_layer_input_size else None
        self.layers = [Layer(weights, config, index) for index in range(config.num_layers)]
        self.norm = weights.norm("model.norm", hidden, config.logit_scale)
        self.head, self._tied = self._load_head(weights)
        weights.check_all_read()
        self._sites, self._places = {**weights.sites, "lm_head": self.head}, weights.places
        # The layers that LoRA may wrap.
        self.projections = {
            name: site
            for name, site in self._sites.items()
            if ".layers." in name and isinstance(site, Linear)
        }
        # As it was stored: full fine-tuning and merging widen weights that had 16 bits.
        dtypes = {layer.weight.dtype for layer in self.projections.values()}
        self.is_float32 = dtypes == {mx.DTYPE_FLOAT32}
        self._joins_rows = all(layer.mixer.joins_rows for layer in self.layers)
        self.positions = Positions(config, context_limit)

    def forward(self, tokens: Array, caches: Sequence[Cache] | None = None) -> Array:
        """tokens [B, L] -> logits [B, L, vocab]. Caches from `new_cache` are read and extended."""
        return self.forward_masked(tokens, None, caches)

    def forward_masked(
        self, tokens: Array, mask: Array | None, caches: Sequence[Cache] | None = None
    ) -> Array:
        """As `forward`, with `mask` in place of the causal mask. Sliding windows still apply.

        The mask is [B, 1, L, S], [B, L, S] or [L, S], where S counts cached and new positions.
        It is boolean (true attends) or additive (0 attends, -inf does not).
        """
        with mx.using_device(self.device):
            self._check_inputs(tokens, caches)
            span = self.span(tokens, caches)
            if mask is not None:
                offering(self.new_cache(), "contents", "apply a mask")
                span.mask = _checked_mask(mask, span)
            return self.logits(self.norm.forward(self.residuals(tokens, span, caches)))

    def new_cache(self) -> list[Any]:
        """Empty caches: one for each layer that has keys and values of its own."""
        return self._states(0)

    def num_layers(self) -> int:
        """The number of decoder layers."""
        return self.config.num_layers

    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, loaded on first use."""
        return self._tokenizer

    def use_carried(self, files: TokenizerFiles) -> None:
        """Put an adapter's chat template and tokenizer in place of the model's own."""
        if files != self.carried:
            self.carried = files
            for cached in ("_tokenizer", "has_tokenizer", "stop_ids"):
                vars(self).pop(cached, None)

    def model_type(self) -> str:
        """The architecture, such as `llama` or `gemma3`."""
        return self.config.architecture

    @property
    def context_length(self) -> int:
        """The most positions that a row may have."""
        return self.context_limit or self.config.context_length

    def sites(self) -> dict[str, Site]:
        """Every layer that can take an update, by its name in a checkpoint."""
        return dict(self._sites)

    def parameters(self) -> dict[str, Array]:
        """Every tensor by its name in a checkpoint. A tied head's is listed once, as the table."""
        arrays = {name: getattr(*place) for name, place in self._places.items()}
        return {name: array for name, array in arrays.items() if array is not None}

    def assign(self, values: Mapping[str, Array]) -> None:
        """Replace some of the `parameters`. Under a gradient, assign the old ones back after."""
        shapes = {name: array.shape for name, array in self.parameters().items()}
        for name, value in values.items():
            if value.shape != shapes.get(name):
                raise ValueError(f"the model has no parameter {name} of shape {list(value.shape)}")
        with mx.using_device(self.device):
            for name, value in values.items():
                owner, part = self._places[name]
                setattr(owner, part, value)
                if self._tied and owner is self.embedding:
                    setattr(self.head, part, value)

    def tables(self) -> tuple[Embedding, Linear | None]:
        """The embedding table and the head, or None if that is tied, as they now are."""
        head = None if self._tied else replace(self.head, lora=None)
        return replace(self.embedding, lora=None), head

    def set_tables(self, table: Embedding, head: Linear | None) -> None:
        """Take the arrays of other `tables`, which may have another number of tokens."""
        if self.layer_inputs and table.out_features > self.layer_inputs.table.out_features:
            raise ValueError("a model with embeddings for each layer cannot take more tokens")
        for site, new in ((self.embedding, table), (self.head, head or table.as_linear())):
            vars(site).update(vars(new), lora=site.lora)
        self.config, self._tied = replace(self.config, vocab_size=table.out_features), head is None
        if head is not None:
            self._places["lm_head.weight"] = self.head, "weight"

    @cached_property
    def layout(self) -> Layout:
        """How this model's batches are laid out."""
        with mx.using_device(self.device):
            # Sinks that are trained take plain attention, which skips nothing.
            skips = all(
                isinstance(mixer, Attention)
                and mixer.sinks is None
                and kernels.skips_other_rows(self.dtype, mixer.head_dim)
                for mixer in (layer.mixer for layer in self.layers)
            )
        return Layout.choose(self.device, self._joins_rows, skips)

    def make_batch(
        self, rows: Sequence[TokenRow], pack_length: int = 0, by_row: bool = False
    ) -> TokenBatch:
        """Lay out rows for next-token prediction. `row_log_probs` needs a batch made `by_row`."""
        return self.make_shifted_batch(shifted(rows), pack_length, by_row)

    def make_shifted_batch(
        self, rows: Sequence[ShiftedRow], pack_length: int = 0, by_row: bool = False
    ) -> TokenBatch:
        """As `make_batch`, for rows that come with their own targets."""
        with mx.using_device(self.device):
            vocab_size = self.config.vocab_size
            return make_shifted_batch(rows, vocab_size, pack_length, self.layout, by_row)

    def hidden_states(self, batch: TokenBatch, checkpoint: bool = False) -> Array:
        """The head's inputs at the batch's N loss positions: [N, hidden]."""
        if batch.first is not None and not self._joins_rows:
            raise ValueError("this model cannot keep joined rows apart; use its own make_batch")
        with mx.using_device(self.device):
            tokens, positions = batch.tokens, batch.positions
            long = self.positions.long_in_batch(tokens, batch.first, positions)
            span = self.span(tokens, None, batch.first, long)
            distinct, sources = (batch.distinct, batch.sources) if long is False else (None, None)
            if distinct is not None and sources is not None and not self.is_random():
                span.distinct, span.sources = distinct, sources
                tokens, positions = mx.take(tokens, distinct, 1), mx.take(sources, positions, 0)
            residuals = self.residuals(tokens, span, None, checkpoint)
            joined = mx.reshape(residuals, 1, -1, self.config.hidden_size)
            return self.norm.forward(mx.squeeze(take_tokens(joined, positions), 0))

    def logits(self, hidden: Array) -> Array:
        """[..., hidden] -> [..., vocab], soft-capped where the architecture is."""
        with mx.using_device(self.device):
            logits, cap = self.head.forward(hidden), self.logit_softcap
            return mx.tanh(logits / cap) * cap if cap else logits

    def loss_sum(self, batch: TokenBatch, checkpoint: bool = False) -> Array:
        """The weighted sum of the batch's cross-entropies, without ever holding all its logits."""
        with mx.using_device(self.device):
            hidden = self.hidden_states(batch, checkpoint)
            return linear_cross_entropy(
                hidden, self.head, batch.targets, batch.weights, self.logit_softcap
            )

    def row_log_probs(self, batch: TokenBatch, count: int) -> Array:
        """The weighted sum of log-probabilities in each of the batch's `count` rows: [count]."""
        with mx.using_device(self.device):
            hidden = self.hidden_states(batch)
            losses = linear_token_cross_entropy(
                hidden, self.head, batch.targets, self.logit_softcap
            )
            return batch.row_sums(-losses, count)

    def generation_cache(self) -> list[State]:
        """As `new_cache`, holding no more than the context limit."""
        return self._states(self.context_limit)

    def next_logits(
        self,
        tokens: Array,
        caches: Sequence[State],
        first: Array | None,
        long: Long | None = None,
        layers: Callable[[Array, Span], Array] | None = None,
    ) -> Array:
        """Feed checked tokens [B, L]; return the float32 logits [B, vocab] after the last.

        `layers` takes their embeddings through all the layers, in place of the decoder's own loop.
        """
        span = self.span(tokens, caches, first, long)
        span.max_window = self.context_limit
        if layers is None:
            residuals = self.residuals(tokens, span, caches)
        else:
            residuals = layers(self.embedded(tokens), span)
        last = mx.squeeze(residuals, 1) if span.length == 1 else residuals[:, -1]
        return self.logits(self.norm.forward(last)).astype(mx.DTYPE_FLOAT32)

    def span(
        self,
        tokens: Array,
        caches: Sequence[Cache | State] | None,
        first: Array | None = None,
        long: Long | None = None,
    ) -> Span:
        """The positions of `tokens` [B, L], which follow those in `caches`.

        `long` is as in `Positions`. By default the rows end with these tokens.
        """
        rows, length = tokens.shape
        offset = caches[0].offset() if caches else 0
        if long is None:
            long = self.positions.long_at(offset + length, offset, first)
        return Span(rows, length, offset, self.positions.rotations(offset, length, long), first)

    def embedded(self, tokens: Array) -> Array:
        """tokens [B, L] -> the first layer's input [B, L, hidden]."""
        x, scale = self.embedding.lookup(tokens, self.dtype), self.config.embedding_scale
        return x if scale == 1 else x * scale

    def residuals(
        self, tokens: Array, span: Span, caches: Sequence[object] | None, checkpoint: bool = False
    ) -> Array:
        """tokens [B, L] -> the last layer's output [B, L, hidden], before the final norm."""
        x = self.embedded(tokens)
        own_inputs = self.layer_inputs.forward(tokens, x) if self.layer_inputs else None
        for index, layer in enumerate(self.layers):
            layer_input = own_inputs[index] if own_inputs else None
            if checkpoint:
                x = layer.checkpointed(x, span, layer_input)
            else:
                state = caches[index] if caches and layer.has_state else None
                x = layer.forward(x, span, state, layer_input)
                # Those layers hold all their arrays until the graph is whole, so no more than half.
                if 2 * (index + 1) <= len(self.layers):
                    offer_head_start(x)
        return x

    @cached_property
    def has_tokenizer(self) -> bool:
        """Whether text is possible. Work on token ids needs no tokenizer."""
        try:
            self.tokenizer()
        except (FileNotFoundError, MissingExtraError):
            return False
        return True

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a reply: those in the configs, and the chat template's end of turn."""
        others = (
            self.tokenizer().stop_ids() if self.has_tokenizer else generation_eos_ids(self.root)
        )
        return frozenset((*self.config.eos_token_ids, *others))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.root, self.carried)

    def is_random(self) -> bool:
        """Whether equal tokens may come to differ. An update that does not say is taken to."""
        return any(map(_draws, self._sites.values()))

    def draws_by_batch(self) -> bool:
        """Whether some dropout sees tokens in another order than the batch's, or only some."""
        others = self._sites.keys() - self.projections.keys()
        return any(_draws(self._sites[n]) for n in others if self._sites[n] is not self.embedding)

    def _states(self, limit: int) -> list[State]:
        return [layer.mixer.new_state(limit) for layer in self.layers if layer.has_state]

    def _load_head(self, weights: WeightReader) -> tuple[Linear, bool]:
        """The head, and whether it is the table."""
        tied, table = self.config.tie_word_embeddings, self.embedding.as_linear()
        if not tied or weights.has("lm_head.weight"):
            head = weights.linear("lm_head", self.config.vocab_size, self.config.hidden_size)
            # Some tied packs store the table twice. One that differs is used, as in transformers.
            if not (tied and _same_dense_weights(head, table)):
                return head, False
            del weights.places["lm_head.weight"]
        return table, True

    def _check_inputs(self, tokens: Array, caches: Sequence[Cache] | None) -> None:
        if not isinstance(tokens, Array):
            raise TypeError(f"tokens must be an Array, got {type(tokens).__name__}")
        if len(tokens.shape) != 2 or not tokens.size:
            raise ValueError(f"tokens must have shape [batch, length], got {list(tokens.shape)}")
        if tokens.dtype.is_floating:
            raise TypeError(f"tokens must be whole ids, got dtype {tokens.dtype}")
        if not is_traced(tokens):
            checked_ids(np.ravel(tokens.numpy()), self.config.vocab_size)
        expected = sum(layer.has_state for layer in self.layers)
        if caches and len(caches) not in (expected, self.config.num_layers):
            raise ValueError(f"the model needs {expected} caches, got {len(caches)}")


def _draws(site: Site) -> bool:
    return site.lora is not None and getattr(site.lora, "is_random", True)


def _same_dense_weights(a: Linear, b: Linear) -> bool:
    if a.scales is not None or b.scales is not None:
        return False
    return not mx.any(a.weight != b.weight).item()


def _checked_mask(mask: Array, span: Span) -> Array:
    """The caller's mask as [B or 1, H or 1, L, S]."""
    if not isinstance(mask, Array):
        raise TypeError(f"the mask must be an Array, got {type(mask).__name__}")
    if not mask.dtype.is_floating and mask.dtype != mx.DTYPE_BOOL:
        raise TypeError(f"the mask must be boolean or additive floats, got dtype {mask.dtype}")
    shape, tail = tuple(mask.shape), (span.length, span.offset + span.length)
    if len(shape) > 4 or shape[-2:] != tail or (len(shape) > 2 and shape[0] not in (1, span.rows)):
        raise ValueError(f"the mask must have shape {[span.rows, 1, *tail]}, got {list(shape)}")
    return mask if len(shape) == 4 else mx.reshape(mask, -1, 1, *tail)
