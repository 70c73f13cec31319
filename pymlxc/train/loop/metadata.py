"""go-mlx's `sft_checkpoint.json`, `distill_checkpoint.json` and `grpo_checkpoint.json`."""

from pathlib import Path
from typing import TypeVar

from pymlxc.common.atomic import write_json
from pymlxc.common.records import StrPath, from_json, read_json, to_json
from pymlxc.train.loop.folder import list_checkpoints

Record = TypeVar("Record")

METADATA_VERSION = 1


def save_metadata(path: StrPath, filename: str, record: object) -> None:
    """Write the dataclass `record` as `filename` in the checkpoint at `path`."""
    values = to_json(record)
    values["version"] = values.get("version") or METADATA_VERSION
    values["path"] = values.get("path") or str(path)
    write_json(_metadata_file(path, filename), values, mode=0o600)


def load_metadata(path: StrPath, filename: str, cls: type[Record]) -> Record:
    """Read the metadata of the checkpoint at `path`, which may also be the file itself."""
    file = _metadata_file(path, filename)
    values = read_json(file)
    version = values.get("version") or METADATA_VERSION
    if version != METADATA_VERSION:
        raise ValueError(
            f"{file} has version {version!r}, and this pymlxc reads version {METADATA_VERSION}"
        )
    try:
        return from_json(cls, {**values, "version": version})
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def resumed_metadata(path: StrPath | None, filename: str, cls: type[Record]) -> Record | None:
    """The metadata of a checkpoint, or of a run folder's last one that has any, else None."""
    if not path:
        return None
    for checkpoint in [*reversed(list_checkpoints(path)), path]:
        if _metadata_file(checkpoint, filename).exists():
            return load_metadata(checkpoint, filename, cls)
    return None


def _metadata_file(path: StrPath, filename: str) -> Path:
    if not path:
        raise ValueError(f"a path is needed for {filename}")
    given = Path(path).expanduser()
    if given.suffix in (".json", ".safetensors") and not given.is_dir():
        return given if given.suffix == ".json" else given.with_name(filename)
    return given / filename
