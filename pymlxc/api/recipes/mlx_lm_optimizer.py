"""mlx-lm's optimiser and learning-rate schedule, as our settings."""

from collections.abc import Mapping
from typing import Any

from pymlxc.api.recipes.keys import Values, as_kind
from pymlxc.common.checks import (
    AMOUNT,
    BELOW_ONE,
    COUNT,
    FRACTION,
    POSITIVE_AMOUNT,
    POSITIVE_COUNT,
    SWITCH,
    Kind,
    one_of,
)
from pymlxc.common.settings import Setting

_OPTIMIZERS = ("adam", "adamw", "muon", "sgd", "adafactor")
# The arguments of each of MLX's schedulers after the peak rate.
_SCHEDULES = {
    "cosine_decay": ("cosine", {"decay_steps": POSITIVE_COUNT, "end": AMOUNT}),
    "linear_schedule": ("linear", {"end": AMOUNT, "decay_steps": POSITIVE_COUNT}),
    "step_decay": ("step", {"decay_factor": FRACTION, "decay_steps": POSITIVE_COUNT}),
    "exponential_decay": ("step", {"decay_factor": FRACTION}),
}


class Table:
    """A table inside a config, which may have only these `keys`."""

    def __init__(self, name: str, values: object, *keys: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{name} must be a table with keys from {', '.join(keys)}")
        for key in values:
            if key not in keys:
                raise ValueError(f"unknown key {key!r} in {name}; it takes {', '.join(keys)}")
        self.name = name
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, default: Any, kind: Kind) -> Any:
        if key not in self.values:
            return default
        return as_kind(f"{key} in {self.name}", self.values[key], Setting(None, kind))

    def numbers(self, key: str, kinds: Mapping[str, Kind], defaults: Values) -> Values:
        """A list of numbers by their names. Those with a default may be left off its end."""
        listed = self.values.get(key, [])
        if not (type(listed) is list and len(kinds) - len(defaults) <= len(listed) <= len(kinds)):
            raise ValueError(f"{key} in {self.name} must be the list [{', '.join(kinds)}]")
        named = Table(f"{self.name}'s {key}", dict(zip(kinds, listed, strict=False)), *kinds)
        for name in kinds.keys() - named.values.keys() - defaults.keys():
            raise ValueError(f"{name} in {named.name} is empty")
        return {name: named.get(name, defaults.get(name), kind) for name, kind in kinds.items()}


def optimizer_values(name: str, config: object) -> Values:
    """MLX's Adam has no weight decay, and neither it nor its AdamW corrects the moments' bias."""
    if (name := name.lower()) not in ("adam", "adamw"):
        raise ValueError(f"optimizer is {name}, but only adam and adamw can be honoured")
    keys = ("betas", "eps", "bias_correction", *["weight_decay"] * (name == "adamw"))
    own = Table("optimizer_config", config, *_OPTIMIZERS).values.get(name, {})
    table = Table(f"optimizer_config's {name}", own, *keys)
    betas = {"beta1": 0.9, "beta2": 0.999}
    if "betas" in table.values:
        betas = table.numbers("betas", dict.fromkeys(betas, BELOW_ONE), {})
    return betas | {
        "eps": table.get("eps", 1e-8, AMOUNT),
        "weight_decay": table.get("weight_decay", 0.01 if name == "adamw" else 0.0, AMOUNT),
        "bias_correction": table.get("bias_correction", False, SWITCH),
    }


def schedule_values(config: object, rate: float) -> Values:
    """The settings that give each update the rate that it has in mlx-lm."""
    table = Table("lr_schedule", config, "name", "arguments", "warmup", "warmup_init")
    if not table.values:
        return {"learning_rate": rate}
    name = as_kind(
        "name in lr_schedule", table.values.get("name", ""), Setting(None, one_of(*_SCHEDULES))
    )
    schedule, kinds = _SCHEDULES[name]
    optional = {"end": 0.0} if schedule == "cosine" else {}
    values = table.numbers("arguments", {"learning_rate": POSITIVE_AMOUNT, **kinds}, optional)
    peak, end = values["learning_rate"], values.pop("end", 0.0)
    start = table.get("warmup_init", 0.0, AMOUNT)
    if max(start, end) > peak:
        raise ValueError("lr_schedule must neither start nor end above its first argument")
    values = {"schedule": schedule, "decay_steps": 1, "final_lr_ratio": end / peak} | values
    if warmup := table.get("warmup", 0, COUNT):
        # Its first update has the rate warmup_init, so the peak comes one update later.
        values |= {"warmup_steps": warmup + 1, "warmup_start": start / peak}
    return values
