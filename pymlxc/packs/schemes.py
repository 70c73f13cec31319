"""How config.json says that a model's weights are quantised."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pymlxc.core.quantized import MODES
from pymlxc.packs.layout import canonical_name
from pymlxc.packs.settings import Settings

ORIGINAL_MODEL = (
    "use the 16-bit model that it was made from, and `pymlxc quantize` to make that smaller"
)


@dataclass(frozen=True)
class QuantizationConfig:
    """One of MLX's formats: `bits` a weight, and a scale for each `group_size`."""

    group_size: int = 64
    bits: int = 4
    mode: str = "affine"  # which alone has a bias for each group too

    def entry(self) -> dict[str, Any]:
        """As config.json states it for a layer."""
        return {key: value for key, value in asdict(self).items() if value != "affine"}


MXFP4 = QuantizationConfig(32, 4, "mxfp4")


def read_quantization(
    outer: Settings, text: Settings
) -> tuple[QuantizationConfig | None, dict[str, QuantizationConfig | None]]:
    """The model's setting, and those of the layers that differ from it. FP8 is read as dense."""
    holder = outer if outer.get("quantization") or outer.get("quantization_config") else text
    table = holder.section("quantization" if holder.get("quantization") else "quantization_config")
    if not table.values or _is_fp8(table):
        return None, {}
    if table.get("quant_method") == MXFP4.mode:
        return MXFP4, {}
    if table.get("quant_method"):
        key = "quant_algo" if table.get("quant_algo") else "quant_method"
        raise table.unsupported(key, ORIGINAL_MODEL)
    default = _format(table, QuantizationConfig())
    layers: dict[str, QuantizationConfig | None] = {}
    for name, value in table.values.items():
        if value is False:
            layers[canonical_name(name)] = None
        elif isinstance(value, Mapping):
            layers[canonical_name(name)] = _format(table.section(name), default)
    return default, layers


def stated_sizes(config: Settings) -> tuple[int, int]:
    """The bits and group size that a config states, supported or not; 0 where it states none."""
    table = config.section("quantization" if config.get("quantization") else "quantization_config")
    if table.get("quant_method") == MXFP4.mode:
        return MXFP4.bits, MXFP4.group_size
    return table.integer("bits", 0, minimum=0), table.integer("group_size", 0, minimum=-1)


def _is_fp8(table: Settings) -> bool:
    """In the words of transformers, NVIDIA's Model Optimizer or compressed-tensors."""
    return (
        table.get("quant_method") in ("fp8", "fbgemm_fp8")
        or table.get("quant_algo") == "FP8"
        or (table.get("format") == "float-quantized" and not table.get("transform_config"))
    )


def _format(settings: Settings, default: QuantizationConfig) -> QuantizationConfig:
    mode = settings.get("mode", "affine")
    if not isinstance(mode, str) or mode not in MODES:
        raise settings.unsupported("mode", f"MLX has {', '.join(MODES)}")
    sizes, widths = MODES[mode]
    if mode != default.mode:
        default = QuantizationConfig(sizes[0], widths[0])
    group_size = settings.integer("group_size", default.group_size)
    bits = settings.integer("bits", default.bits)
    if group_size not in sizes:
        raise settings.unsupported("group_size", f"MLX has {tuple(sorted(sizes))}")
    if bits not in widths:
        raise settings.unsupported("bits", f"MLX has {tuple(sorted(widths))}")
    return QuantizationConfig(group_size, bits, mode)
