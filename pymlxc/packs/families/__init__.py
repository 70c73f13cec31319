"""The supported families, a module for each group of close kin. One decoder runs them all."""

from collections.abc import Mapping
from typing import Any

from pymlxc.packs.families import gemma, gemma4, gpt_oss, lfm2, llama, mistral, phi, qwen, qwen3_5
from pymlxc.packs.families.family import Family

FAMILIES: dict[str, Family] = {
    name: family
    for module in (llama, mistral, qwen, qwen3_5, gemma, gemma4, gpt_oss, phi, lfm2)
    for name, family in module.FAMILIES.items()
}
# Multimodal models that name their text model in `text_config`, and the one they have otherwise.
WRAPPERS = {"mistral3": "mistral"}


def family_name(model_type: str) -> str:
    """`gemma3` for `gemma3_text`, and so on; other names are returned as they are."""
    return next((name for name in FAMILIES if model_type in FAMILIES[name].aliases), model_type)


def architecture_of(raw: Mapping[str, Any]) -> str:
    """The architecture that a parsed config.json names, supported or not; "" if it names none."""
    if wrapped := WRAPPERS.get(str(raw.get("model_type"))):
        text = raw.get("text_config")
        return (architecture_of(text) if isinstance(text, Mapping) else "") or wrapped
    for section in (raw, raw.get("text_config")):
        if isinstance(section, Mapping) and section.get("model_type"):
            return family_name(str(section["model_type"]))
    classes = raw.get("architectures")
    if isinstance(classes, list) and classes:
        # The whole stem must match: Qwen2MoeForCausalLM is not a qwen2.
        stem = str(classes[0]).partition("For")[0].lower().removesuffix("text")
        return next((n for n in FAMILIES if n.replace("_", "") == stem.replace("_", "")), stem)
    return ""
