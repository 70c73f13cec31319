"""`job.json`: what a published job holds, and how to check it."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.records import errors_about, from_json

MANIFEST_FILE = "job.json"
MANIFEST_FORMAT = "pymlxc-job"
MANIFEST_VERSION = 1
MAX_MANIFEST_BYTES = 4 << 20

_FILE_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


@dataclass
class FileEntry:
    """A file beside `job.json`, with its length in bytes and its SHA-256 in hex."""

    path: str
    size: int
    sha256: str


@dataclass
class ArgumentEntry:
    """One array that an exported plan takes: the type of its spec, its dtype and its shape.

    A first axis of -1 is the batch.
    """

    type: str
    dtype: str
    shape: list[int]


@dataclass
class PlanEntry:
    """An exported plan. What the publisher did not know about it is empty or 0."""

    file: FileEntry
    max_batch_size: int = 0
    arguments: list[ArgumentEntry] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)


@dataclass(kw_only=True)
class Manifest:
    """The whole of `job.json`. The parameters' file names its tensors "0", "1" and so on."""

    format: str = MANIFEST_FORMAT
    version: int = MANIFEST_VERSION
    mlx_version: str
    parameters: FileEntry
    plans: dict[str, PlanEntry]
    client_config: dict[str, Any] = field(default_factory=dict)

    def files(self) -> list[FileEntry]:
        """Every file that a worker needs."""
        return [self.parameters, *(plan.file for plan in self.plans.values())]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text:.40} is not finite")
    return number


def parse_manifest(data: bytes, where: str, mlx_version: str) -> Manifest:
    """Read `job.json`, refusing what this process could not run or should not fetch."""
    try:
        values = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(values, dict) or values.get("format") != MANIFEST_FORMAT:
        raise ValueError(f"{where} does not describe a pymlxc job")
    if values.get("version") != MANIFEST_VERSION:
        raise ValueError(
            f"{where} has format version {values.get('version')!r}, "
            f"and this pymlxc reads version {MANIFEST_VERSION}"
        )
    with errors_about(where):
        manifest = from_json(Manifest, values)
    if manifest.mlx_version != mlx_version:
        raise ValueError(
            f"{where} was published with MLX {manifest.mlx_version}, but this is MLX "
            f"{mlx_version} and exported plans do not cross versions; publish the job again"
        )
    for entry in manifest.files():
        if not _FILE_NAME.fullmatch(entry.path):
            raise ValueError(f"{where} names {entry.path!r}, which is not a file inside the job")
        if entry.size < 0:
            raise ValueError(f"{where} gives {entry.path} a negative size")
    return manifest
