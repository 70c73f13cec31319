"""Find a model's folder or GGUF file from a path or a Hugging Face name."""

import fnmatch
import glob
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from pymlxc.common.atomic import write_json
from pymlxc.common.extras import require
from pymlxc.common.hub_errors import hub_errors
from pymlxc.common.records import StrPath, read_json
from pymlxc.packs.chat_template import EXTRA_TEMPLATES, read_chat_template
from pymlxc.packs.config import load_config
from pymlxc.packs.families import FAMILIES, architecture_of
from pymlxc.packs.gguf_header import is_tagged, model_at, models_among, parts_of
from pymlxc.packs.layout import (
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    listed,
    weight_files,
)

_HUB_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<tag>[\w.+-]+))?(@(?P<revision>[\w./-]+))?"
)
_SMALL = ("*.json", "*.jinja", "*.model", "*.txt", f"{EXTRA_TEMPLATES}/*.jinja")
# Repositories often hold the same weights again as PyTorch, ONNX or "consolidated" files.
# Early mlx-lm called its files weights.00.safetensors.
_WEIGHTS = ("model*.safetensors", "weights*.safetensors")
_PATIENCE_SECONDS = 10


def resolve_model(name_or_path: StrPath) -> Path:
    """Return the folder of a model given as a path, as `owner/name` or as `owner/name@revision`.

    For a GGUF model it is the file, which `owner/name:Q4_K_M` chooses among several. A local path
    wins, and any other file stands for its folder. A model that is whole in the Hugging Face
    cache is used from there, and is never replaced by a later commit.
    """
    text = os.fspath(name_or_path)
    if not text:
        raise ValueError("the model path is empty; give a folder or a Hugging Face name")
    path = Path(os.path.expanduser(text))
    if path.exists():
        return model_at(path)
    name = _HUB_NAME.fullmatch(text) if isinstance(name_or_path, str) else None
    if name is None:
        raise FileNotFoundError(
            f"there is no model folder at {text} (a Hugging Face name has the form owner/name)"
        )

    repo, revision, tag = name["repo"], name["revision"], name["tag"] or ""
    if tag and (file := _cached_gguf(repo, revision, tag)):
        return file
    if not tag and (cached := _cached_snapshot(repo, revision)):
        if _may_lack_files(repo, cached):
            _complete(repo, cached)
        return cached
    if Path(name["owner"]).is_dir():
        raise FileNotFoundError(f"there is no model folder at {text}")
    try:
        return _download(repo, revision, tag)
    except ConnectionError:
        # Only now, since the repository may hold other models than the one in the cache.
        if file := _cached_gguf(repo, revision, tag):
            return file
        raise


def is_hub_name(text: str) -> bool:
    """Whether `text` has the form of a model's name on the Hub."""
    return _HUB_NAME.fullmatch(text) is not None


def _hub() -> Any:
    return require("huggingface_hub", "llm")


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The cached copy, unless an interrupted download left it without some of its weights."""
    with suppress(OSError, ValueError):
        config = _hub().try_to_load_from_cache(repo, CONFIG_FILE, revision=revision)
        if isinstance(config, str) and weight_files(Path(config).parent):
            return Path(config).parent
    return None


def _cached_gguf(repo: str, revision: str | None, tag: str) -> Path | None:
    """The one cached GGUF model that the tag names, if all its parts are there."""
    with suppress(OSError, ValueError):
        folder = _fetch(repo, revision, [], local_files_only=True)
        (file,) = _tagged(list(folder.rglob("*")), tag)
        return file if all(part.exists() for part in parts_of(file)) else None
    return None


def _tagged(files: list[Path], tag: str) -> list[Path]:
    return [file for file in models_among(files) if not tag or is_tagged(file, tag)]


def _may_lack_files(repo: str, folder: Path) -> bool:
    """Other tools fetch only what they need, and a base model may have no template to fetch."""
    with suppress(OSError, ValueError, KeyError):
        names = read_json(_listing_path(repo, folder))["files"]
        return not all((folder / name).exists() for name in names)
    with suppress(OSError, ValueError):
        # Clients that remember a repository's files raise here if any of these is missing.
        _fetch(repo, folder.name, [f"{EXTRA_TEMPLATES}/*.jinja"], local_files_only=True)
        has_tokenizer = all((folder / n).exists() for n in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE))
        return not (has_tokenizer and read_chat_template(folder))
    return True


def _complete(repo: str, folder: Path) -> None:
    """Add the small files of the cached commit, so that the weights are never fetched again."""
    try:
        with hub_errors(repo, folder.name):
            _fetch_small_files(repo, folder.name, _file_names(repo, folder.name))
    except OSError as error:
        if not _hub().constants.HF_HUB_OFFLINE:
            warnings.warn(
                f"the cached copy of {repo} may lack its tokenizer or a chat template, and is used "
                f"as it is: {error}. Set HF_HUB_OFFLINE=1 to stop asking the Hub",
                stacklevel=3,
            )


def _download(repo: str, revision: str | None, tag: str) -> Path:
    with hub_errors(repo, revision):
        names = _file_names(repo, revision)
    if tag or CONFIG_FILE not in names or not (weights := _matching(names, _WEIGHTS)):
        return _download_gguf(repo, revision, tag, list(map(Path, names)))
    with hub_errors(repo, revision):
        folder = _fetch_small_files(repo, revision, names)
    if architecture_of(read_json(folder / CONFIG_FILE)) not in FAMILIES:
        load_config(folder)  # It raises, and names the architectures that are supported.
    with hub_errors(repo, revision):
        _fetch_all(repo, folder.name, weights)
    return folder


def _download_gguf(repo: str, revision: str | None, tag: str, files: list[Path]) -> Path:
    if not (models := models_among(files)):
        lacks = "GGUF files" if tag else "its config or safetensors weights"
        raise FileNotFoundError(f"{repo} lacks {lacks} on the Hub")
    if len(chosen := _tagged(files, tag)) != 1:
        names = [file.name for file in chosen or models]
        raise ValueError(
            f"name one of the GGUF files of {repo}, as in {repo}:{names[0]}; "
            f"it has {listed(names, 40)}"
        )
    with hub_errors(repo, revision):
        parts = [part.as_posix() for part in parts_of(chosen[0])]
        return _cached_gguf(repo, revision, chosen[0].name) or (
            _fetch_all(repo, revision, parts) / chosen[0]
        )


def _file_names(repo: str, revision: str | None) -> list[str]:
    info = _hub().model_info(repo, revision=revision, timeout=_PATIENCE_SECONDS)
    return [file.rfilename for file in info.siblings or ()]


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    """As in a shell, a star does not reach into folders."""
    return [
        name
        for name in names
        if any(fnmatch.fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def _fetch_small_files(repo: str, revision: str | None, names: list[str]) -> Path:
    small = _matching(names, _SMALL)
    folder = _fetch_all(repo, revision, small)
    with suppress(OSError):  # The cache may be read-only.
        write_json(_listing_path(repo, folder), {"version": 1, "files": small})
    return folder


def _fetch_all(repo: str, revision: str | None, names: list[str]) -> Path:
    folder = _fetch(repo, revision, [glob.escape(name) for name in names])
    # The client falls back on its cache when it loses the connection, however little is there.
    if missing := [name for name in names if not (folder / name).exists()]:
        raise ConnectionError(f"{missing[0]} did not arrive")
    return folder


def _fetch(repo: str, revision: str | None, patterns: list[str], **more: bool) -> Path:
    return Path(_hub().snapshot_download(repo, revision=revision, allow_patterns=patterns, **more))


def _listing_path(repo: str, folder: Path) -> Path:
    """Where we note a commit's small files. The cache's own folders are the client's alone."""
    return Path(_hub().constants.HF_ASSETS_CACHE, "pymlxc", repo, f"{folder.name}.json")
