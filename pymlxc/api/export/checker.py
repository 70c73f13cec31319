"""Read a fused or exported model back, and compare it with its base and adapter on some rows."""

import threading
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pymlxc.api.as_trained import open_as_trained
from pymlxc.api.export.scoring import Scores, score
from pymlxc.api.models.base_model import BaseModel
from pymlxc.api.models.loading import LoadConfig, load_internal
from pymlxc.common.checks import check_count, check_type
from pymlxc.common.records import StrPath
from pymlxc.common.settings import check_settings
from pymlxc.core import DeviceType
from pymlxc.packs.adapters.files import read_adapter
from pymlxc.packs.base_model import adapter_base
from pymlxc.packs.config import load_config
from pymlxc.packs.gguf.export import wider_format
from pymlxc.packs.gguf_info import nominal_type
from pymlxc.packs.gguf_model.file import open_gguf
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.lineage import AlreadyFusedWarning
from pymlxc.packs.source import SourceModel
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.record import DataError
from pymlxc.train.data.rows import DataReport, EncodedData, encode_samples
from pymlxc.train.data.settings import DatasetBatchConfig

_MUCH = 0.1  # of the adapter's gain, or without one of the loss
_NOTICEABLE = 0.01  # a smaller change of loss is within what another few rows would change


@dataclass
class ExportCheck:
    """Mean losses on the rows' replies, and how near the export is to the base with its adapter.

    `gain_kept` is (base_loss - export_loss) / (base_loss - adapter_loss), or None if the adapter
    gains nothing. `agreement` is the share of targets at which both find the same token likeliest.
    Without an adapter, `adapter_loss` is None and the export is compared with the base.
    """

    base_loss: float
    adapter_loss: float | None
    export_loss: float
    gain_kept: float | None
    agreement: float
    data: DataReport


class ExportChecker:
    """Compares exports of a model and adapter with the two themselves, on your own rows.

    Making one reads and tokenises the rows but loads no weights, so make it before you export.
    `data` is read as `run_model_eval` reads it for metrics, and `max_samples` takes only the first
    rows. Without `model_path`, the model is the one that the adapter names.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> run = model.train_sft("train.jsonl", max_steps=2, save_path="adapter")
        >>> checker = mlx.ExportChecker("valid.jsonl", adapter_path="adapter")
        >>> result = mlx.quantize_model_pack_to_gguf(adapter_path="adapter", output_path="tuned")
        >>> checker.check(result.weight_path).agreement > 0.5
        True
    """

    def __init__(
        self,
        data: Data,
        model_path: StrPath = "",
        adapter_path: StrPath = "",
        *,
        batch: DatasetBatchConfig | None = None,
        max_samples: int = 0,
        device: DeviceType | str = "",
    ) -> None:
        self._batch = batch = batch or DatasetBatchConfig()
        check_type("batch", batch, DatasetBatchConfig)
        check_settings(batch)
        check_count("max_samples", max_samples)
        if adapter_path and not model_path:
            model_path = adapter_base(adapter_path)
        self._model, self._adapter, self._device = model_path, adapter_path, device
        self._reading = open_as_trained(data, adapter_path or model_path, limit=max_samples)
        root = resolve_model(model_path)
        self._config, self._layers = load_config(root), set[str]()
        carried, size = {}, self._config.vocab_size
        if adapter_path:
            adapter = read_adapter(adapter_path)
            carried, self._layers = dict(adapter.carried), set(adapter.pairs)
            # An adapter with a tokenizer may have added tokens.
            size = max(
                size, adapter.vocab_size, Tokenizer(root, carried).vocab_size if carried else 0
            )
        self._vocab_size = size
        self._data = self._encoded(Tokenizer(root, carried) if self._reading.has_text else None)
        rows, plan = self._data.rows, batch.ordering(pads=False).plan(self._data.lengths)
        self._batches = [[rows[i] for sequence in each for i in sequence] for each in plan]
        self._references: list[Scores] = []

    def shared_system_prompt(self) -> str:
        """The system prompt that every row begins with, or "" if they have no one in common."""
        firsts = [sample.messages[0] if sample.messages else {} for sample in self._reading]
        prompts = {
            each.get("content", "") if each.get("role") == "system" else "" for each in firsts
        }
        return str(prompts.pop()) if len(prompts) == 1 else ""

    def check(
        self, export_path: StrPath, *, cancel: threading.Event | None = None, progress: bool = False
    ) -> ExportCheck:
        """Load the export and score it. Warns if it lost over a tenth of the adapter's gain.

        One model is in memory at a time. The base's scores are kept for further calls.
        """
        root = resolve_model(export_path)
        if not self._references:
            self._references = self._score(self._model, self._adapter, "base", cancel, progress)
        base, reference = self._references[0], self._references[-1]
        (export,) = self._score(root, "", "export", cancel, progress)
        gain = base.loss - reference.loss
        result = ExportCheck(
            base_loss=base.loss,
            adapter_loss=reference.loss if self._adapter else None,
            export_loss=export.loss,
            gain_kept=(base.loss - export.loss) / gain if gain > _NOTICEABLE else None,
            agreement=float(np.mean(export.choices == reference.choices)),
            data=self._data.report,
        )
        for message in filter(None, (self._verdict(result, root), self._retokenised(root))):
            warnings.warn(message, stacklevel=2)
        if self._adapter and result.gain_kept is None:
            warnings.warn(
                f"the adapter does not lower the loss on these rows ({base.loss:.4f} without it, "
                f"{reference.loss:.4f} with it); are they like the rows that it was trained on?",
                stacklevel=2,
            )
        return result

    def _encoded(self, tokenizer: Tokenizer | None, warn: bool = True) -> EncodedData:
        limit = min(filter(None, (self._batch.max_seq_len, self._config.context_length)), default=0)
        encoder = SampleEncoder(tokenizer, self._batch.no_eos)
        return encode_samples(self._reading, encoder, limit, self._vocab_size, warn=warn)

    def _score(
        self,
        path: StrPath,
        adapter: StrPath,
        name: str,
        cancel: threading.Event | None,
        progress: bool,
    ) -> list[Scores]:
        """Without the adapter, and then with it. Switched off, it still lends its new tokens."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AlreadyFusedWarning)  # the export has said so
            model = BaseModel(load_internal(path, LoadConfig(0, adapter, self._device)))
        with model:
            found = [self._pass(model, name, False, cancel, progress)]
            return found + (
                [self._pass(model, "adapter", True, cancel, progress)] if adapter else []
            )

    def _pass(
        self, model: BaseModel, name: str, adapted: bool, cancel: threading.Event | None, bar: bool
    ) -> Scores:
        decoder = model.internal()
        with decoder.adapter.disabled() if decoder.adapter and not adapted else nullcontext():
            return score(decoder, self._batches, f"checking the {name}", cancel, bar)

    def _verdict(self, result: ExportCheck, root: Path) -> str:
        wanted = result.base_loss if result.adapter_loss is None else result.adapter_loss
        gain = wanted if result.gain_kept is None else result.base_loss - wanted
        if result.export_loss - wanted <= max(_MUCH * gain, _NOTICEABLE):
            return ""
        share = max(result.gain_kept or 0, 0)
        loss = f"{result.export_loss:.4f} against {wanted:.4f}"
        finding = (
            f"the export's loss is {loss}"
            if result.gain_kept is None
            else f"the export keeps {share:.0%} of the adapter's gain (its loss is {loss})"
        )
        return f"{finding}; {self._remedy(root)}"

    def _remedy(self, root: Path) -> str:
        if root.is_file():
            return wider_format(nominal_type(open_gguf(root).header).lower())
        export = SourceModel(root)
        changed = {export.stored_names.get(f"{layer}.weight") for layer in self._layers}
        if export.quantized and (not changed or not changed.isdisjoint(export.quantized)):
            return "quantise to more bits, or fuse without --requantize"
        return "fuse with --dtype float32, or keep the adapter separate"

    def _retokenised(self, root: Path) -> str:
        """The scores are on training's tokens, so the export's own text handling is tried apart."""
        if not self._reading.has_text:
            return ""
        try:
            theirs = self._encoded(Tokenizer(root), warn=False).rows
        except (DataError, FileNotFoundError) as error:
            return f"the export's tokenizer cannot read the rows: {error}"
        own = {row.ids.tobytes() for row in theirs}
        if differing := sum(row.ids.tobytes() not in own for row in self._data.rows):
            return (
                f"the export's tokenizer and chat template give other tokens than training's for "
                f"{differing} of {len(self._data.rows)} rows; its loss here is on training's"
            )
        return ""
