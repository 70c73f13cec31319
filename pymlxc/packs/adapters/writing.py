"""`AdapterWeights` as each format's tensors and config, or a refusal of what it cannot hold."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from pymlxc import core as mx
from pymlxc.packs.adapters.config import GO_MLX, MLX_LM, PEFT, PEFT_PREFIX, PYMLXC, VERSION
from pymlxc.packs.adapters.experts import (
    PARAMETER,
    as_parameters,
    flattened,
    is_bare_router,
    is_stack,
    needs_model,
)
from pymlxc.packs.adapters.tables import BaseTables, whole_table
from pymlxc.packs.adapters.weights import AdapterWeights
from pymlxc.packs.layout import HEAD, LAYER_KEY, TABLE, TABLES, layer_paths
from pymlxc.packs.references import name_and_revision

Tensors = dict[str, mx.Array]
Config = dict[str, Any]
_NEEDS_MODEL = f"an adapter that changes {TABLE} or {HEAD} needs its base model here; add --model"


class Base(NamedTuple):
    """What is known of the model that an adapter is written for."""

    num_layers: int | None = None
    tables: BaseTables | None = None


def usual_format(weights: AdapterWeights) -> str:
    """go-mlx's, where that can hold the adapter."""
    return PYMLXC if _beyond_go_mlx(weights) else GO_MLX


def in_format(format: str, weights: AdapterWeights, base: Base) -> tuple[Tensors, Config]:
    """The content of the weight file and of adapter_config.json."""
    cannot_hold, write = _FORMATS[format]
    if format != GO_MLX and weights.changes_tables and weights.base_is_tied is None:
        raise ValueError(_NEEDS_MODEL)
    if format != PEFT and needs_model(weights):
        raise ValueError("PEFT's adapter on experts needs its base model here; add --model")
    if what := cannot_hold(weights):
        others = [name for name, (beyond, _) in _FORMATS.items() if not beyond(weights)]
        raise ValueError(
            f"{format}'s format cannot hold {what}; write {' or '.join(others)}, or fuse it"
        )
    return write(weights if format == PEFT else weights.uniform(), base)


def _beyond_go_mlx(weights: AdapterWeights) -> str:
    """go-mlx passes over tensors that it does not know, and would run the rest."""
    tables = [key for key in TABLES if key in weights.arrays()]
    kinds = {"DoRA": weights.magnitudes, "experts": any(map(is_stack, weights.pairs))}
    return " or ".join([k for k in kinds if kinds[k]] + [f"changes to {t}" for t in tables])


def _as_go_mlx(weights: AdapterWeights, base: Base) -> tuple[Tensors, Config]:
    tensors = {}
    for key, (a, b) in weights.pairs.items():
        tensors[f"{key}.lora_a"], tensors[f"{key}.lora_b"] = a, b
    config = {
        "rank": weights.rank,
        "alpha": _tidy(weights.alpha),
        "num_layers": max(_layer_indices(weights.pairs), default=-1) + 1,
        "lora_layers": layer_paths(weights.pairs),
    }
    optional = {
        "dropout": weights.dropout,
        "rslora": weights.rank_stabilised,
        "base_model": weights.base_model,
    }
    return tensors, config | {name: value for name, value in optional.items() if value}


def _as_pymlxc(weights: AdapterWeights, base: Base) -> tuple[Tensors, Config]:
    """No tensor has a name that go-mlx knows, so it refuses the whole adapter."""
    tensors = {f"{key}.adapter_magnitude": m for key, m in weights.magnitudes.items()}
    tensors |= {f"{key}.adapter_rows": rows.values for key, rows in weights.rows.items()}
    for key, (a, b) in weights.pairs.items():
        tensors[f"{key}.adapter_a"], tensors[f"{key}.adapter_b"] = a, b
    return tensors, {
        "format": PYMLXC,
        "version": VERSION,
        **_as_go_mlx(weights, base)[1],
        "dora": bool(weights.magnitudes),
        "token_ids": {key: rows.ids for key, rows in weights.rows.items()},
        "vocab_size": weights.vocab_size,
        "head_follows": weights.head_follows,
        "base_is_tied": weights.base_is_tied,
        "base_model": weights.base_model,
    }


def _beyond_mlx_lm(weights: AdapterWeights) -> str:
    if weights.rows:
        return f"trained rows of {' and '.join(weights.rows)}"
    if weights.changes_tables and weights.base_is_tied and not weights.head_follows:
        return f"separate changes to {TABLE} and the {HEAD} that is tied to it"
    return ""


def _as_mlx_lm(weights: AdapterWeights, base: Base) -> tuple[Tensors, Config]:
    tensors, prefix = {}, "language_model." if weights.multimodal else ""
    for key, (a, b) in weights.pairs.items():
        pair = (b, a) if key == TABLE else (a, b) if is_stack(key) else (a.T, b.T)
        tensors[f"{prefix}{key}.lora_a"], tensors[f"{prefix}{key}.lora_b"] = pair
    tensors |= {f"{prefix}{key}.m": magnitude for key, magnitude in weights.magnitudes.items()}
    first = min(_layer_indices(weights.pairs), default=0)
    config = {
        "fine_tune_type": "dora" if weights.magnitudes else "lora",
        # mlx-lm adapts this many final layers, or all for -1. Those without tensors keep B = 0.
        "num_layers": base.num_layers - first if base.num_layers else -1,
        "lora_parameters": {
            "rank": weights.rank,
            "scale": weights.alpha / weights.rank,
            "dropout": weights.dropout,
            "keys": [prefix + k if k in TABLES else k for k in layer_paths(weights.pairs)],
        },
    }
    named = zip(("model", "revision"), name_and_revision(weights.base_model), strict=True)
    return tensors, config | {key: value for key, value in named if value}


def _beyond_peft(weights: AdapterWeights) -> str:
    """PEFT keeps rows that lie under a pair in the base table, which a tied head shares."""
    if any(map(is_bare_router, weights.magnitudes)):
        return "DoRA on a router"
    if not weights.base_is_tied or weights.head_follows or not weights.rows.keys() & weights.pairs:
        return ""
    table, head = (weights.rows.get(key) for key in TABLES)
    if table and head and table.ids == head.ids and mx.array_equal(table.values, head.values):
        return ""
    return f"separate rows under LoRA for {TABLE} and the {HEAD} that is tied to it"


def _as_peft(weights: AdapterWeights, base: Base) -> tuple[Tensors, Config]:
    def module_of(key: str) -> str:
        return key.replace("model.", "model.language_model.", 1) if weights.multimodal else key

    weights = as_parameters(_with_head_listed(weights))
    tensors, config = _peft_rows(weights, base, module_of)
    ranks, alphas, parameters = {}, {}, {}
    for key, (a, b) in sorted(weights.pairs.items()):
        (module, _, parameter), rank = module_of(key).partition(PARAMETER), a.dim(-2)
        target = f"{module}.{parameter or 'weight'}" if parameter or is_bare_router(key) else module
        if target != module:
            parameters[key] = target
        if parameter:
            a, b = flattened(a, b)
            # The wrapper of a module's second parameter holds that of its first.
            is_inner = (
                parameter != "down_proj" and key.replace(parameter, "down_proj") in weights.pairs
            )
            module += ".base_layer" * is_inner
        if key == TABLE:
            tensors[f"{module}.lora_embedding_A"], tensors[f"{module}.lora_embedding_B"] = b.T, a.T
        else:
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = a, b
        if key in weights.magnitudes:
            tensors[f"{module}.lora_magnitude_vector"] = weights.magnitudes[key]
        if rank != weights.rank:
            ranks[target] = rank
        alpha = _peft_alpha(weights, weights.scales[key], rank)
        if not math.isclose(alpha, _peft_alpha(weights), rel_tol=1e-7):
            alphas[target] = alpha
    # Short names, which serving stacks expect, would also match the layers left unadapted.
    layers = [key for key in weights.pairs if key not in parameters]
    paths, indices = layer_paths(layers), sorted(_layer_indices(layers))
    is_grid = len(layers) == len(paths) * len(indices)
    is_grid = is_grid and not (weights.multimodal or weights.changes_tables or parameters)
    short, long = [p.rpartition(".")[2] for p in paths], sorted(map(module_of, layers))
    base_name, revision = name_and_revision(weights.base_model)
    config |= {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name or None,
        "revision": revision,
        "r": weights.rank,
        "lora_alpha": _peft_alpha(weights),
        "lora_dropout": weights.dropout,
        "target_modules": short if is_grid else long,
        "layers_to_transform": indices if is_grid else None,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "bias": "none",
        "inference_mode": True,
    }
    if parameters:
        if weights.dropout:
            warnings.warn(
                "PEFT has no dropout for experts or routers, so its lora_dropout is 0", stacklevel=2
            )
        config |= {"target_parameters": sorted(parameters.values()), "lora_dropout": 0.0}
    switches = {
        "use_dora": weights.magnitudes,
        "use_rslora": weights.rank_stabilised,
        "ensure_weight_tying": weights.head_follows,
    }
    config |= {name: True for name, is_on in switches.items() if is_on}
    return {PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}, config


def _with_head_listed(weights: AdapterWeights) -> AdapterWeights:
    if not weights.head_follows:
        return weights
    changes: dict[str, Any] = {name: getattr(weights, name) for name in ("pairs", "scales", "rows")}
    changes |= {name: {**by, HEAD: by[TABLE]} for name, by in changes.items() if TABLE in by}
    return replace(weights, **changes)


def _peft_rows(
    weights: AdapterWeights, base: Base, module_of: Callable[[str], str]
) -> tuple[Tensors, Config]:
    """Some rows as trainable tokens, all as a module to save, and those under LoRA as its base."""
    tensors, modules, tokens = {}, [], {}
    is_under_lora = bool(weights.rows.keys() & weights.pairs)
    # PEFT passes the trainable tokens of a table on to a head that is tied to it.
    stays_apart = weights.base_is_tied and not weights.head_follows and TABLE in weights.rows
    for key, rows in weights.rows.items():
        module = module_of(key)
        if rows.ids is not None and not (is_under_lora or stays_apart):
            if not (key == HEAD and weights.head_follows):
                tensors[f"{module}.token_adapter.trainable_tokens_delta"] = rows.values
                tokens[module] = rows.ids
            continue
        table = rows.values
        if rows.ids is not None:
            if base.tables is None:
                raise ValueError(_NEEDS_MODEL)
            table = whole_table(weights, key, base.tables)
        tensors[f"{module}{'.base_layer' * (key in weights.pairs)}.weight"] = table
        modules += [] if is_under_lora else [module]
    config = {"modules_to_save": modules, "trainable_token_indices": tokens}
    return tensors, {name: value for name, value in config.items() if value}


def _peft_alpha(weights: AdapterWeights, scale: float | None = None, rank: int = 0) -> float:
    """The `lora_alpha` that gives a layer its scale, or by default the nominal one."""
    alpha, rank = (weights.alpha, weights.rank) if scale is None else (scale * rank, rank)
    return _tidy(round(alpha / math.sqrt(rank), 10) if weights.rank_stabilised else alpha)


def _layer_indices(keys: Iterable[str]) -> set[int]:
    return {int(key["index"]) for key in filter(None, map(LAYER_KEY.fullmatch, keys))}


def _tidy(value: float) -> float:
    """16 rather than 16.0: other readers declare alpha an integer."""
    return int(value) if float(value).is_integer() else value


# What of an adapter each format cannot hold, and its writer.
_FORMATS = {
    GO_MLX: (_beyond_go_mlx, _as_go_mlx),
    MLX_LM: (_beyond_mlx_lm, _as_mlx_lm),
    PEFT: (_beyond_peft, _as_peft),
    PYMLXC: (lambda weights: "", _as_pymlxc),
}
