"""go-mlx's `sft_checkpoint.json`, `distill_checkpoint.json` and `grpo_checkpoint.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pymlxc.common.atomic import write_json
from pymlxc.common.records import StrPath, errors_about, from_json, read_json, to_json
from pymlxc.train.loop.folder import list_checkpoints

Record = TypeVar("Record")

METADATA_VERSION = 1


class Result(Protocol):
    """The fields that the results of all methods have."""

    adapter: Any
    run: Any
    stopped: bool
    checkpoints: list[str]
    checkpoint_metadata: list[Any]
    resume_path: str
    resumed_from: Any


@dataclass(frozen=True)
class MetadataFile(Generic[Record]):
    """One method's file, which holds a dataclass. A path is its folder, or a file in that."""

    name: str
    kind: type[Record]

    def save(self, path: StrPath, record: Record) -> None:
        values = to_json(record)
        values["version"] = values.get("version") or METADATA_VERSION
        values["path"] = values.get("path") or str(path)
        write_json(self._at(path), values)

    def load(self, path: StrPath) -> Record:
        file = self._at(path)
        values = read_json(file)
        version = values.get("version") or METADATA_VERSION
        if version != METADATA_VERSION:
            raise ValueError(
                f"{file} has version {version!r}, and this pymlxc reads version {METADATA_VERSION}"
            )
        with errors_about(file):
            return from_json(self.kind, {**values, "version": version})

    def note_resume(self, result: Result, source: StrPath | None) -> None:
        """Note a checkpoint, or a run's last that has this file. As in go-mlx, none need have."""
        if source:
            places = (*reversed(list_checkpoints(source)), source)
            found = next((place for place in places if self._at(place).exists()), None)
            result.resume_path, result.resumed_from = str(source), found and self.load(found)

    def _at(self, path: StrPath) -> Path:
        if not path:
            raise ValueError(f"a path is needed for {self.name}")
        given = Path(path).expanduser()
        if given.suffix in (".json", ".safetensors") and not given.is_dir():
            return given if given.suffix == ".json" else given.with_name(self.name)
        return given / self.name
