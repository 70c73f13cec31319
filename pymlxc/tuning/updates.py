"""The updates that make up an adapter: new ones for some settings, or those that were saved."""

from dataclasses import dataclass, field
from typing import Any

from pymlxc import core as mx
from pymlxc.core import DType
from pymlxc.models.decoder import Decoder
from pymlxc.nn.dora import DoRALinear
from pymlxc.nn.expert_lora import LoRAExperts
from pymlxc.nn.lora import LoRALinear, new_lora_linear
from pymlxc.nn.tables import LoRATable, TokenRows, rows_of
from pymlxc.packs.adapters.tables import fitted
from pymlxc.packs.adapters.weights import AdapterWeights
from pymlxc.packs.layout import HEAD, TABLE, TABLES
from pymlxc.packs.tokenizer_files import TokenizerFiles
from pymlxc.tuning.settings import LoRASettings
from pymlxc.tuning.targets import adapted_layers, check_frozen, expert_stacks
from pymlxc.tuning.tokens import base_tables, sized, trained_ids, with_tokens


@dataclass
class TableChanges:
    """What an adapter does to the vocabulary, the table and the head, besides LoRA."""

    rows: dict[str, TokenRows] = field(default_factory=dict)
    vocab_size: int = 0  # if it is not the model's
    head_follows: bool = False  # the head is tied, and shares the table's updates
    carried: TokenizerFiles = field(default_factory=dict)


Updates = tuple[dict[str, LoRALinear], TableChanges]


def new_updates(model: Decoder, settings: LoRASettings) -> Updates:
    """Untrained ones, with which the model computes what it did."""
    dtype, is_dora = DType.parse(settings.dtype), settings.method == "dora"
    names, is_tied = adapted_layers(model, settings), model.tables()[1] is None
    check_frozen(model, settings)
    vocabulary = with_tokens(model, settings.add_tokens)
    ids = trained_ids(model, vocabulary, settings.train_tokens)
    changes = TableChanges(carried=vocabulary.carried)
    changes.vocab_size = vocabulary.size * (vocabulary.size != model.config.vocab_size)
    if is_dora and (TABLE in names or (HEAD in names and ids != [])):
        raise ValueError(
            "DoRA cannot adapt the embedding table, a head that is tied to it or a head with "
            "trained tokens; leave them out of the targets, and use --train-tokens for their rows"
        )
    if is_dora and not expert_stacks(model).keys().isdisjoint(names):
        raise ValueError("DoRA cannot adapt experts; leave them out of the targets, or use LoRA")
    layers = {}
    with mx.using_device(model.device), sized(model, vocabulary.size):
        sites = _sites(model)
        for name in TABLES[: 1 if is_tied else 2] if ids != [] else ():
            changes.rows[name] = TokenRows(sites[name], ids, rows_of(sites[name], ids))
        alpha = settings.effective_alpha()
        for name in names:
            layer = new_lora_linear(sites[name], settings.rank, alpha, dtype, settings.dropout)
            if settings.lora_init == "uniform":
                bound = sites[name].in_features ** -0.5
                a = mx.random_uniform(-bound, bound, layer.a.shape)
                layer.set_params(a.astype(dtype), layer.b)
            layers[name] = DoRALinear(layer) if is_dora else _plain(name, layer, changes)
    changes.head_follows = is_tied and TABLE in {*layers, *changes.rows}
    return layers, changes


def saved_updates(model: Decoder, weights: AdapterWeights) -> Updates:
    """Those of a saved adapter, if it fits the model."""
    sites = _sites(model)
    shapes = {name: (*site.weight.shape[:-1], site.in_features) for name, site in sites.items()}
    weights = fitted(_without_unused_layers(weights, model), base_tables(*model.tables()), shapes)
    carried = {**model.carried, **weights.carried}
    changes, layers = TableChanges({}, weights.vocab_size, weights.head_follows, carried), {}
    with mx.using_device(model.device), sized(model, weights.vocab_size or model.config.vocab_size):
        for name, rows in weights.rows.items():
            changes.rows[name] = TokenRows(sites[name], *rows)
        for name, (a, b) in weights.pairs.items():
            rank, scale, magnitude = a.dim(-2), weights.scales[name], weights.magnitudes.get(name)
            layer = LoRALinear(sites[name], a, b, scale, rank, scale * rank, weights.dropout)
            is_plain = magnitude is None
            layers[name] = (
                _plain(name, layer, changes) if is_plain else DoRALinear(layer, magnitude)
            )
    return layers, changes


def _sites(model: Decoder) -> dict[str, Any]:
    return {**model.projections, **expert_stacks(model), TABLE: model.embedding, HEAD: model.head}


def _plain(name: str, layer: LoRALinear, changes: TableChanges) -> LoRALinear:
    if layer.a.ndim == 3:
        return LoRAExperts(**vars(layer))
    return LoRATable(**vars(layer), rows=changes.rows.get(name)) if name in TABLES else layer


def _without_unused_layers(weights: AdapterWeights, model: Decoder) -> AdapterWeights:
    """Checkpoints can hold, and so adapters wrap, projections of layers that borrow their keys."""
    used = weights.without(
        *(
            f"model.layers.{index}.self_attn.{projection}"
            for index, layer in enumerate(model.config.layers)
            if layer.kv_source is not None
            for projection in ("k_proj", "v_proj")
        )
    )
    # An adapter with nothing else would load and do nothing, so it is left to be refused.
    return used if used.pairs else weights
