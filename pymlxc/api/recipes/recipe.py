"""A whole run by name: its model, data and settings, and the calls that carry it out."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pymlxc.api import distill, grpo, preference, sft
from pymlxc.api.config import RunConfig
from pymlxc.api.models import LoRAConfig
from pymlxc.api.recipes.keys import CONFIGS, keys_of
from pymlxc.api.root_model import Model, load_model
from pymlxc.api.run_record import Named
from pymlxc.api.sizing import check_model_fits
from pymlxc.common.settings import keywords_for
from pymlxc.train.data.dataset import open_data
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.data.sources import Places, validation_source
from pymlxc.train.loop.events import Handlers
from pymlxc.train.methods.grpo.rewards import load_reward
from pymlxc.train.methods.grpo.samples import read_prompts
from pymlxc.train.methods.presets import SHAPE
from pymlxc.tuning.settings import LoRASettings, refuse_adapter_settings


@dataclass
class Recipe:
    """All that was chosen for one run of a training command. `load_recipe` makes one.

    `settings` holds the choices by their fields' names, with `model`, `data` and the other inputs.
    `notes` says where those came from that the caller did not give.
    """

    command: str
    settings: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def config(self) -> Any:
        """The method's checked config, such as an `SFTConfig`, with the command's defaults."""
        keys, chosen = keys_of(self.command), self.settings
        defaults = {name: it.cli_default for name, it in keys.items() if it.cli_default is not None}
        keywords = keywords_for(CONFIGS[self.command], defaults | chosen)
        lora = {name: chosen[name] for name in SHAPE if name in chosen}
        if "adapter" in chosen and LoRASettings(**lora) != LoRASettings():
            raise ValueError(
                "--adapter goes on training that adapter as it is, so --method, --rank, --targets "
                "and the other flags for a new one do not apply; to build on it, fuse it first"
            )
        if lora.get("method") == "full":
            refuse_adapter_settings(lora)
        if lora:
            keywords["lora"] = LoRAConfig(**lora)
        if names := chosen.get("reward"):
            keywords["reward_funcs"] = Named(map(load_reward, names), names)
        config = CONFIGS[self.command](**keywords)
        config.check()
        return config

    def run(
        self,
        *,
        events: Handlers | None = None,
        cancel: threading.Event | None = None,
        progress: bool = False,
    ) -> Any:
        """Load the data and the model, train, and return the method's result."""
        return self.prepared()(events=events, cancel=cancel, progress=progress)

    def prepared(self) -> Callable[..., Any]:
        """Load the data and the model, and return the call that trains, with `run`'s keywords."""
        config, get = self.config(), self.settings.get
        reading = DatasetConfig(
            as_chat=get("as_chat", False), encoding=get("encoding"), columns=get("columns", {})
        )
        # The data comes first, so that a mistake in it shows before a model loads.
        data, valid = self.settings["data"], validation_source(get("data"), get("valid"))
        for name in ("eval_every", "keep_best", "patience"):
            is_for_prompts = name == "eval_every" and get("eval_prompts")
            if get(name) and valid is None and not is_for_prompts:
                flag = keys_of(self.command)[name].flag
                raise ValueError(f"{flag} needs validation data; add --valid FILE")
        if self.command in ("dpo", "kto"):
            train = preference.train_dpo if self.command == "dpo" else preference.train_kto
            return partial(
                train, self._model(config), data, config, valid=valid, dataset_config=reading
            )
        read: Any = _prompts if self.command == "grpo" else open_data
        data = read(data, reading, split="train")
        valid = read(valid, reading, split="valid") if isinstance(valid, list) else valid
        model = self._model(config)
        if self.command == "distill":
            teacher = self._load("teacher", "teacher_adapter")
            runner = distill.new_model_distill_runner(teacher, model)
            return partial(distill.run_distillation, runner, data, config, valid=valid)
        method: Any = grpo.train_grpo if self.command == "grpo" else sft.train_sft
        return partial(method, model, data, config, valid=valid)

    def _model(self, config: RunConfig) -> Model:
        get = self.settings.get
        model, teacher = self.settings["model"], get("teacher", "")
        if config.checks_memory():
            check_model_fits(model, config, teacher_path=teacher, device=get("device", ""))
        return self._load("model", "adapter", get("context_length", 0))

    def _load(self, model: str, adapter: str, context_length: int = 0) -> Model:
        get = self.settings.get
        return load_model(
            self.settings[model],
            adapter_path=get(adapter, ""),
            device=get("device", ""),
            context_length=context_length,
        )


def _prompts(places: list[Any], reading: DatasetConfig, split: str) -> Named:
    return Named(read_prompts(Places(places), reading, split=split), places, reading)
