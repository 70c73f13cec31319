"""From the tensors of an adapter's files, in any format's names and layout, to `AdapterWeights`."""

import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from pymlxc import core as mx
from pymlxc.core.tensorfile import TensorFile
from pymlxc.packs.adapters.config import MLX_LM, PEFT, PEFT_PREFIX, AdapterConfig
from pymlxc.packs.adapters.experts import PARAMETER, is_bare_router, is_stack, unflattened
from pymlxc.packs.adapters.weights import AdapterWeights, Rows
from pymlxc.packs.experts import JOINED
from pymlxc.packs.layout import (
    HEAD,
    LAYER_KEY,
    TABLE,
    TABLES,
    canonical_name,
    is_other_modality,
    listed,
)

Parts = dict[str, mx.Array]
# What each ending of a tensor's name holds. PEFT's matrices for an embedding are the transposes.
_ENDINGS: dict[str | None, str] = {
    **dict.fromkeys(("lora_a", "lora_A", "adapter_a"), "a"),
    **dict.fromkeys(("lora_b", "lora_B", "adapter_b"), "b"),
    "lora_embedding_A": "b",
    "lora_embedding_B": "a",
    **dict.fromkeys(("lora_magnitude_vector", "m", "adapter_magnitude"), "magnitude"),
    **dict.fromkeys(("token_adapter.trainable_tokens_delta", "adapter_rows"), "rows"),
    **dict.fromkeys(("token_adapter.base_layer", "base_layer", "modules_to_save", None), "table"),
    "original_module": "replaced",
}
_TENSOR_NAME = re.compile(
    rf"(?:{re.escape(PEFT_PREFIX)})?(?P<module>.+?)"
    rf"(\.(?P<ending>{'|'.join(map(re.escape, filter(None, _ENDINGS)))}))?(\.default)?(\.weight)?"
)


def adapted_layers(files: Iterable[Path]) -> list[str]:
    """The layers of which the files hold a LoRA matrix."""
    parsed = (_parse(name) for file in files for name in TensorFile(file).specs)
    return [canonical_name(module) for module, part in parsed if part in ("a", "b")]


def read_weights(config: AdapterConfig, files: Iterable[Path]) -> AdapterWeights:
    """What the files hold, checked against the config."""
    stored = _read_parts(config, files)
    weights = AdapterWeights(
        {},
        {},
        config.rank,
        config.alpha,
        config.dropout,
        multimodal=any("language_model." in module for module in stored),
        base_model=config.base_model,
        rank_stabilised=config.rank_stabilised,
        vocab_size=config.vocab_size,
        head_follows=config.head_follows and TABLE in map(canonical_name, stored),
        base_is_tied=config.base_is_tied,
    )
    if len(set(map(canonical_name, stored))) < len(stored):
        keys = sorted(map(canonical_name, stored))
        raise ValueError(f"it holds {max(keys, key=keys.count)} twice, under different prefixes")
    for module, parts in sorted(stored.items()):
        if whole := [str(part.dtype) for part in parts.values() if not part.dtype.is_floating]:
            raise ValueError(f"{module} must be floating point, got {' and '.join(whole)}")
        if parts.keys() & {"a", "b", "magnitude"}:
            _add_pair(weights, config, module, _parameter_of(config, module, stored), parts)
        _add_rows(weights, config, canonical_name(module), parts)
    _check_nothing_is_missing(weights, config)
    mx.eval(*(array for arrays in weights.arrays().values() for array in arrays))
    weights.check_finite()
    return weights


def _parse(name: str) -> tuple[str, str]:
    """The module, and the part of it."""
    parsed = _TENSOR_NAME.fullmatch(name)
    return (parsed["module"], _ENDINGS[parsed["ending"]]) if parsed else (name, "")


def _read_parts(config: AdapterConfig, files: Iterable[Path]) -> dict[str, Parts]:
    """Each module's tensors as stored. A later file wins, as in go-mlx."""
    of_layers = {"a", "b", "magnitude"} if config.dora else {"a", "b"}
    of_tables = of_layers | {"rows"} | ({"table", "replaced"} if config.format == PEFT else set())
    stored: dict[str, Parts] = {}
    unknown, unused = [], []
    for reader in map(TensorFile, files):
        for name in reader.specs:
            module, part = _parse(name)
            key = canonical_name(module)
            if part in of_layers and is_other_modality(module):
                unused.append(name)
            elif (key in TABLES and part in of_tables) or (
                LAYER_KEY.fullmatch(key) and part in of_layers
            ):
                stored.setdefault(module, {})[part] = reader.read(name)
            else:
                unknown.append(name)
    if unknown:
        raise ValueError(f"these are not LoRA matrices of a decoder layer: {listed(unknown)}")
    if unused:
        warnings.warn(f"skipped {len(unused)} adapter tensors for images or audio", stacklevel=4)
    return stored


def _parameter_of(config: AdapterConfig, module: str, modules: Collection[str]) -> str:
    """The parameter that PEFT adapted in a module, or "". It wraps it again for a second."""
    stem = module.removesuffix(".base_layer")
    if config.format != PEFT or not stem.endswith(".experts"):
        return "weight" * (config.format == PEFT and is_bare_router(module))
    first, second = JOINED
    if f"{stem}.base_layer" in modules:
        return second if module == stem else first
    is_first = any(f".{stem}.{first}".endswith(f".{target}") for target in config.parameters)
    return first if is_first else second


def _add_pair(
    weights: AdapterWeights, config: AdapterConfig, module: str, parameter: str, parts: Parts
) -> None:
    key = canonical_name(module)
    if parameter:
        module = f"{module.removesuffix('.base_layer')}.{parameter}"
    rank = config.rank_of(module)
    if not parts.keys() >= {"a", "b"}:
        half = "b" if "b" in parts else "a"
        raise ValueError(f"the other half of the pair is missing for {module}.lora_{half}")
    a, b = parts["a"], parts["b"]
    if parameter in JOINED:
        key = key.removesuffix(".base_layer") + PARAMETER + parameter
        a, b = unflattened(a, b, rank)
    elif config.format == MLX_LM and a.ndim != 3:
        a, b = (b, a) if key == TABLE else (a.T, b.T)
    elif config.format == PEFT and key == TABLE:
        a, b = a.T, b.T
    axes = 3 if is_stack(key) and not config.dora else 2
    if not a.ndim == b.ndim == axes or a.shape[:-1] != (*b.shape[:-2], rank) or b.dim(-1) != rank:
        raise ValueError(
            f"{module} has shapes {list(parts['a'].shape)} and {list(parts['b'].shape)}, "
            f"which are not a linear layer's at rank {rank} in {config.format}'s layout"
        )
    weights.pairs[key] = mx.contiguous(a), mx.contiguous(b)
    weights.scales[key] = config.scale_of(module)
    if config.dora:
        if key == TABLE:
            raise ValueError(f"DoRA on {key} is not read: PEFT and mlx-lm define it differently")
        if "magnitude" not in parts or parts["magnitude"].shape != b.shape[:1]:
            raise ValueError(f"it is a DoRA adapter, but {module} lacks its {len(b)} magnitudes")
        weights.magnitudes[key] = parts["magnitude"]


def _add_rows(weights: AdapterWeights, config: AdapterConfig, key: str, parts: Parts) -> None:
    for part in parts.keys() & {"rows", "table"}:
        values = parts[part]
        if values.ndim != 2 or not values.size:
            raise ValueError(f"{key} has shape {list(values.shape)}, which is not a table's")
        if part == "rows" and key == HEAD and config.head_follows and HEAD not in config.token_ids:
            continue  # a tied head repeats the table's
        if part == "table" and config.token_ids.get(key, ()) is not None:
            weights.saved_tables[key] = values
            continue
        ids = config.token_ids.get(key, [])
        if ids is not None and len(ids) != len(values):
            raise ValueError(f"{key} has {len(values)} new rows, but the config names {len(ids)}")
        weights.rows[key] = Rows(ids, values)


def _check_nothing_is_missing(weights: AdapterWeights, config: AdapterConfig) -> None:
    if not weights.pairs:
        raise ValueError("it holds no LoRA tensors for a language model")
    # PEFT stores the rows of a tied pair once.
    expected = config.token_ids.keys() - ({HEAD} if config.head_follows else set())
    if missing := sorted(expected - weights.rows.keys()):
        raise ValueError(f"its config says that {missing[0]} was trained, but its rows are missing")
