"""llama.cpp's architectures that load."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pymlxc.packs.families import FAMILIES, family_name
from pymlxc.packs.families.family import Family
from pymlxc.packs.gguf_model import readers
from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.gguf_model.keys import Keys

_Config = dict[str, Any]


class Architecture(NamedTuple):
    """transformers' names for it, and what adds its own entries to the config."""

    model_type: str
    class_stem: str
    readers: tuple[Callable[[Keys, Family, _Config], _Config], ...] = ()

    @property
    def family(self) -> Family:
        """Our facts about it."""
        return FAMILIES[family_name(self.model_type)]


_ARCHITECTURES = {
    "llama": Architecture("llama", "Llama"),
    "mistral3": Architecture("ministral3", "Ministral3", (readers.ministral,)),
    "smollm3": Architecture("smollm3", "SmolLM3", (readers.smollm3,)),
    "qwen2": Architecture("qwen2", "Qwen2"),
    "qwen3": Architecture("qwen3", "Qwen3"),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3Moe", (readers.experts,)),
    "qwen35": Architecture("qwen3_5_text", "Qwen3_5", (readers.delta_net,)),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", "Qwen3_5Moe", (readers.delta_net, readers.experts)
    ),
    "qwen3next": Architecture("qwen3_next", "Qwen3Next", (readers.delta_net, readers.experts)),
    "gemma2": Architecture("gemma2", "Gemma2", (readers.gemma,)),
    "gemma3": Architecture("gemma3_text", "Gemma3", (readers.gemma,)),
    "gemma4": Architecture("gemma4_text", "Gemma4", (readers.gemma4,)),
    "gpt-oss": Architecture("gpt_oss", "GptOss", (readers.gpt_oss,)),
    "granite": Architecture("granite", "Granite", (readers.granite,)),
    "lfm2": Architecture("lfm2", "Lfm2", (readers.lfm2,)),
    "olmo2": Architecture("olmo3", "Olmo3", (readers.olmo,)),
    "phi3": Architecture("phi3", "Phi3", (readers.phi,)),
}


def architecture_of(model: GGUFFile) -> Architecture:
    """The row for a model under llama.cpp's names. Any other architecture is refused."""
    if (kind := model.section("general").get("type")) in ("adapter", "imatrix"):
        raise ValueError(f"it holds llama.cpp's {kind}, and no model")
    if model.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"the GGUF architecture {model.architecture!r} does not load; those that do are "
            f"{', '.join(_ARCHITECTURES)}; use the safetensors model that it was made from"
        )
    return _ARCHITECTURES[model.architecture]
