"""Full fine-tuning: the model's own tensors are the parameters, and the result is a model."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.records import StrPath
from pymlxc.core import Array
from pymlxc.models.decoder import Decoder
from pymlxc.packs.layout import TABLES
from pymlxc.packs.source import SourceModel
from pymlxc.packs.tokenizer_files import TokenizerFiles
from pymlxc.packs.trained_model import write_trained_model
from pymlxc.tuning.settings import LoRASettings, are_given, refuse_adapter_settings
from pymlxc.tuning.targets import trained_tensors
from pymlxc.tuning.tokens import resize, with_tokens
from pymlxc.tuning.trainable import Trainable, digest


class FullTuning(Trainable):
    """Trains a dense model in place, in the dtype that it computes in."""

    def __init__(self, model: Decoder, settings: LoRASettings) -> None:
        if any(site.scales is not None for site in model.sites().values()):
            raise ValueError(
                f"{model.name or model.root} is quantised, and full fine-tuning needs dense "
                "weights; use the model that it was made from and quantise the result, or "
                "--method lora or dora"
            )
        defaults = vars(LoRASettings())
        changed = [name for name, value in vars(settings).items() if value != defaults[name]]
        refuse_adapter_settings(changed + ["target_keys"] * are_given(settings.target_keys))
        self._model_name = model.name
        self.model, self._names = model, trained_tensors(model, settings)
        frozen = {f"{name}.weight" for name in TABLES} & model.parameters().keys() - {*self._names}
        if settings.add_tokens and frozen:
            raise ValueError(f"added tokens cannot be learnt while {min(frozen)} is frozen")
        self._before = model.tables() if settings.add_tokens else None, model.merged_carried
        vocabulary = with_tokens(model, settings.add_tokens)
        resize(model, vocabulary.size)
        self.carry(vocabulary.carried)
        with mx.using_device(model.device):
            self.assign([param.astype(model.dtype) for param in self.values()])

    def carry(self, files: TokenizerFiles) -> None:
        super().carry(files)
        self.model.merged_carried = files

    def parameters(self) -> dict[str, Array]:
        everything = self.model.parameters()
        return {name: everything[name] for name in self._names}

    def _install(self, params: Mapping[str, Array]) -> None:
        self.model.assign(params)
        self.model.name = ""  # No file holds these weights.

    def unload(self) -> None:
        """Take back the added tokens of a run that was refused."""
        tables, carried = self._before
        self.model.merged_carried, self.model.name = carried, self._model_name
        self.model.use_carried(carried)
        if tables:
            self.model.set_tables(*tables)

    def identity(self) -> dict[str, Any]:
        return {"tuning": "full", "trained tensors": digest(" ".join(self._names))}

    def save(self, path: StrPath) -> None:
        """Write the whole model, with its config and tokenizer, into a folder."""
        model, config = self.model, {"vocab_size": self.model.config.vocab_size}
        if model.tables()[1]:
            config["tie_word_embeddings"] = False
        tensors = model.parameters()
        write_trained_model(path, self._source, tensors, model.dtype, config, model.carried)

    def read(self, path: Path) -> list[Array]:
        raise ValueError(f"cannot resume from {path}: it is not a checkpoint; give it as the model")

    @cached_property
    def _source(self) -> SourceModel:
        return SourceModel(self.model.root)
