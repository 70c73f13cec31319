"""Named sets of settings, and which of them carry over to a run that they were not measured on."""

import warnings
from collections.abc import Mapping
from typing import Any

from pymlxc.common.checks import one_of
from pymlxc.common.settings import declared
from pymlxc.tuning.settings import LoRASettings

# Measured on supervised fine-tuning of a new LoRA adapter. docs/configs.md repeats the values.
PRESETS: dict[str, dict[str, Any]] = {
    "recommended": {
        "target_keys": ["all-linear"],
        "rank": 16,
        "alpha": 32.0,
        "learning_rate": 1e-3,
        "schedule": "cosine",
        "warmup_steps": 0.1,
        "batch_size": 4,
        "max_grad_norm": 1.0,
    },
}
PRESET = one_of(*PRESETS)
SHAPE = tuple(name for _, name, _ in declared(LoRASettings))


def preset_values(name: str, command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a preset adds to the `given` fields. Where it was not measured, it sets no rate.

    `given` has the key `adapter` if the run has one already.
    """
    PRESET.check("preset", name)
    method = given.get("method", "lora")
    keeps_shape = method == "full" or "adapter" in given
    values = {
        key: list(value) if isinstance(value, list) else value
        for key, value in PRESETS[name].items()
        if key not in given and not (keeps_shape and key in SHAPE)
    }
    differences = {
        command: command != "train",
        f"the method {method}": method != "lora",
        "an existing adapter": "adapter" in given,
    }
    if unmeasured := " with ".join(what for what, differs in differences.items() if differs):
        advice = ", but not the learning rate" if values.pop("learning_rate", None) else ""
        listed = ", ".join(f"{key} {_shown(value)}" for key, value in values.items()) or "nothing"
        warnings.warn(
            f"the preset {name} was measured for fine-tuning a new LoRA adapter, and not for "
            f"{unmeasured}; here it sets {listed}{advice}",
            stacklevel=4,
        )
    return values


def _shown(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)
