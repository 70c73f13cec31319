"""Convert an adapter to another format, and merge adapters exactly."""

from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.common.records import StrPath
from pymlxc.packs.adapters.files import (
    LoRAAdapterInfo,
    inspect_lora_adapter,
    read_adapter,
    write_adapter,
)
from pymlxc.packs.adapters.tables import BaseTables, fitted
from pymlxc.packs.adapters.weights import AdapterWeights
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.merge_types import ModelMergeSource, source_weights
from pymlxc.packs.output import check_output
from pymlxc.packs.references import model_reference
from pymlxc.packs.source import SourceModel
from pymlxc.packs.tokenizer_files import carried_by_all


def convert_lora_adapter(
    adapter_path: StrPath, output_path: StrPath, format: str, model_path: StrPath | None = None
) -> LoRAAdapterInfo:
    """Write an adapter again as `go-mlx`, `mlx-lm`, `peft` or `pymlxc`, with the same updates.

    Args:
        adapter_path: The saved adapter, in any of those formats.
        output_path: A new folder.
        format: The format to write.
        model_path: A model to check the adapter against and to name its layers for. A go-mlx
            adapter for a multimodal checkpoint needs it.

    Example:
        >>> mlx.new_lora(mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")).save("adapter")
        >>> mlx.convert_lora_adapter("adapter", "for-peft", "peft").rank
        8
    """
    target = check_output(output_path, adapter_path)
    _write(target, read_adapter(adapter_path), format, model_path)
    return inspect_lora_adapter(target)


def merge_lora_adapters(
    sources: Sequence[ModelMergeSource],
    output_path: StrPath,
    format: str | None = None,
    model_path: StrPath | None = None,
) -> LoRAAdapterInfo:
    """Write the adapter whose update is the weighted sum of the sources' updates.

    The weights are used as given, so 1 and -1 make a difference; all zero means equal shares.
    The result's rank is the sum of the ranks, and its format defaults to the first source's.
    """
    if not sources:
        raise ValueError("merging needs at least one adapter")
    weights = source_weights(sources)
    target = check_output(output_path, *(source.path for source in sources))
    merged = _concatenated([read_adapter(source.path) for source in sources], weights)
    _write(target, merged, format or inspect_lora_adapter(sources[0].path).format, model_path)
    return inspect_lora_adapter(target)


def _write(
    target: StrPath, weights: AdapterWeights, format: str, model_path: StrPath | None
) -> None:
    if model_path is None:
        write_adapter(target, weights, format)
        return
    model = SourceModel(model_path)
    tables, depth = BaseTables.of(model), model.pack.num_layers
    weights = fitted(weights, tables, model.layer_shapes())
    name = model_reference(resolve_model(model_path))
    write_adapter(target, weights, format, depth, model.multimodal, name, tables)


def _concatenated(adapters: list[AdapterWeights], weights: list[float]) -> AdapterWeights:
    """[B1 B2] @ [A1; A2] is B1 @ A1 + B2 @ A2, whereas averaging A and B adds cross terms."""
    if any(adapter.magnitudes or adapter.changes_tables for adapter in adapters):
        raise ValueError(
            "only plain LoRA of a model's blocks adds up, not DoRA or changes to the embedding "
            "table or the head; fuse each adapter, and merge the models"
        )
    first = adapters[0]
    scale = first.alpha / first.rank or 1.0
    pairs = {}
    for key in sorted({key for adapter in adapters for key in adapter.pairs}):
        downs, ups = [], []
        for adapter, weight in zip(adapters, weights, strict=True):
            if key in adapter.pairs:
                a, b = (matrix.astype(mx.DTYPE_FLOAT32) for matrix in adapter.pairs[key])
                downs.append(a)
                ups.append(b * (weight * adapter.scales[key] / scale))
        shapes = {(*b.shape[:-1], a.dim(-1)) for a, b in zip(downs, ups, strict=True)}
        if len(shapes) > 1:
            raise ValueError(f"the adapters are for different models: {key} is {sorted(shapes)}")
        pairs[key] = mx.concatenate(downs, -2), mx.concatenate(ups, -1)
    rank = max(a.dim(-2) for a, _ in pairs.values())
    multimodal = any(adapter.multimodal for adapter in adapters)
    scales = dict.fromkeys(pairs, scale)
    carried = carried_by_all(adapter.carried for adapter in adapters)
    return AdapterWeights(
        pairs, scales, rank, scale * rank, first.dropout, multimodal, first.base_model, carried
    )
