"""What go-mlx's training configs add to the engine's settings: second names and nested configs."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, TypeVar

from pymlxc.api.models.lora_config import LoRAConfig, implied_config
from pymlxc.common.checks import check_type
from pymlxc.common.options import configured
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import SKIP
from pymlxc.common.settings import Setting, declared
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.presets import preset_values
from pymlxc.tuning.settings import LoRASettings

_Config = TypeVar("_Config", bound="RunConfig")
_Class = TypeVar("_Class", bound=type[Any])


def _shortcuts(holder: str, names: Mapping[str, str]) -> Callable[[_Class], _Class]:
    """Let a config take fields of the one nested at `holder` as its own, under the given names."""

    def shortcut(name: str) -> property:
        def assign(self: Any, value: object) -> None:
            nested = copy.copy(getattr(self, holder))  # since other configs may share it
            setattr(nested, name, value)
            setattr(self, holder, replace(nested))

        return property(lambda self: getattr(getattr(self, holder), name), assign)

    def decorate(cls: _Class) -> _Class:
        construct = cls.__init__

        @functools.wraps(construct)
        def __init__(self: Any, *args: Any, **keywords: Any) -> None:
            given = {name: keywords.pop(name) for name in names if name in keywords}
            construct(self, *args, **keywords)
            for name, value in given.items():
                setattr(self, name, value)

        cls.__init__ = __init__
        cls.shortcuts = list(dict.fromkeys([*getattr(cls, "shortcuts", ()), *names]))
        for name, own in names.items():
            setattr(cls, name, shortcut(own))
        return cls

    return decorate


batch_shortcuts = _shortcuts("batch", {f.name: f.name for f in fields(DatasetBatchConfig)})
_LORA_KEYWORDS = {
    it.flag[2:].replace("-", "_"): name for _, name, it in declared(LoRASettings) if it.flag
}
#: Each dataclass that extends `RunConfig` needs this, to take keywords that are named like flags.
lora_shortcuts = _shortcuts("lora", _LORA_KEYWORDS)


@lora_shortcuts
@dataclass(kw_only=True)
class RunConfig(RunSettings):
    """`RunSettings`, with the adapter to train and a probe."""

    command: ClassVar[str] = "train"
    lora: LoRAConfig = field(default_factory=implied_config, metadata=SKIP)
    learning_rate: float = Setting(0.0).means("above 0, takes the place of `adamw.learning_rate`")
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)

    def peak_learning_rate(self) -> float:
        """The learning rate after warm-up and before decay."""
        return self.learning_rate or self.adamw.learning_rate

    def check(self) -> None:
        """Raise if a setting is out of range."""
        check_type("lora", self.lora, LoRAConfig, "use pymlxc.LoRAConfig")
        super().check()
        if self.probe_sink is not None and not isinstance(self.probe_sink, ProbeSink):
            raise TypeError("probe_sink needs emit_probe(event); wrap a function in ProbeSinkFunc")


def _preset_keywords(kind: type[RunConfig], name: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """What a preset adds to the keywords. A nested config among them is taken whole."""
    given = {_LORA_KEYWORDS.get(key, key): value for key, value in keywords.items()}
    for nested in ("lora", "adamw", "batch"):
        given = vars(keywords[nested]) | given if is_dataclass(keywords.get(nested)) else given
    keyword_of = {name: key for key, name in _LORA_KEYWORDS.items()}
    added = preset_values(name, kind.command, given)
    return {keyword_of.get(key, key): value for key, value in added.items()}


def checked(kind: type[_Config], given: _Config | None, keywords: dict[str, Any]) -> _Config:
    """A checked copy of the caller's config, or of the default one, changed by `keywords`."""
    if (preset := keywords.get("preset")) is not None and given is not None:
        raise TypeError("a config has every setting already; give the preset with keywords alone")
    keywords = {name: value for name, value in keywords.items() if name != "preset"}
    if preset is not None:
        keywords = _preset_keywords(kind, preset, keywords) | keywords
    config = configured(kind, given, keywords)
    config.check()
    return config
