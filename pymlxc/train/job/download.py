"""Fetches a published job and checks every byte of it before anything is loaded."""

import hashlib
import io
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.common.progress import ProgressBar, progress_bar
from pymlxc.core import Array
from pymlxc.core.tensorfile import TensorFile
from pymlxc.train.job.exported import ExportedPlan
from pymlxc.train.job.manifest import MANIFEST_FILE, MAX_MANIFEST_BYTES, FileEntry, parse_manifest
from pymlxc.train.job.transport import FolderSource, HttpSource


class _ScratchFolder:
    """A private folder that goes away with this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="pymlxc-job-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass
class _Fetcher:
    source: FolderSource | HttpSource
    cancel: threading.Event | None

    def copy(self, name: str, stream: BinaryIO, limit: int, bar: ProgressBar) -> str:
        """Copy at most `limit` bytes and return their SHA-256."""
        digest = hashlib.sha256()
        for chunk in self.source.chunks(name):
            check_cancel(self.cancel)
            if stream.tell() + len(chunk) > limit:
                raise ValueError(
                    f"{self.source.locate(name)} is larger than its size limit of {limit:,} bytes"
                )
            stream.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
        return digest.hexdigest()

    def save(self, entry: FileEntry, path: Path, bar: ProgressBar) -> None:
        with path.open("wb") as stream:
            digest = self.copy(entry.path, stream, entry.size, bar)
        if digest != entry.sha256.lower():
            raise ValueError(
                f"{self.source.locate(entry.path)} does not match its SHA-256 in {MANIFEST_FILE}: "
                "it is damaged, or the job changed during the download"
            )


def download_job(
    source: FolderSource | HttpSource,
    max_bytes: int,
    cancel: threading.Event | None,
    progress: bool,
) -> tuple[list[Array], dict[str, ExportedPlan], dict[str, Any]]:
    """A job's parameters, plans and client config, from files that may total `max_bytes`."""
    fetcher = _Fetcher(source, cancel)
    text = io.BytesIO()
    fetcher.copy(MANIFEST_FILE, text, MAX_MANIFEST_BYTES, ProgressBar())
    manifest = parse_manifest(text.getvalue(), source.locate(MANIFEST_FILE), mx.version())
    total = sum(entry.size for entry in manifest.files())
    if total > max_bytes:
        raise ValueError(
            f"the job's size is {total:,} bytes, over the limit of {max_bytes:,}; raise max_bytes"
        )
    # What is loaded is the checked copy, which nobody can change in between.
    scratch = _ScratchFolder()
    parameters = scratch.path / "parameters.safetensors"
    plan_paths = [scratch.path / f"{number}.mlxfn" for number in range(len(manifest.plans))]
    try:
        with progress_bar(total, "download", "B", progress) as bar:
            for entry, path in zip(manifest.files(), [parameters, *plan_paths], strict=True):
                fetcher.save(entry, path, bar)
        plans = {
            name: ExportedPlan(
                path, plan.max_batch_size, plan.arguments, plan.inputs, plan.outputs, scratch
            )
            for (name, plan), path in zip(manifest.plans.items(), plan_paths, strict=True)
        }
        return _read_parameters(parameters), plans, manifest.client_config
    except BaseException:
        scratch.remove()
        raise


def _read_parameters(path: Path) -> list[Array]:
    file = TensorFile(path)
    names = [str(index) for index in range(len(file.specs))]
    if set(names) != set(file.specs):
        raise ValueError("the job's parameters must be named 0, 1 and so on")
    arrays = [file.read(name) for name in names]
    path.unlink()
    return arrays
