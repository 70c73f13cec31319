"""Find a model's folder from a path or a Hugging Face name."""

import os
import re
from contextlib import suppress
from pathlib import Path

from pymlxc.common.extras import require
from pymlxc.common.records import StrPath
from pymlxc.packs.gguf_header import model_at
from pymlxc.packs.layout import CONFIG_FILE, TOKENIZER_FILE, weight_files

_HUB_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
# Repositories often hold the same weights again as PyTorch, ONNX or "consolidated" files.
# Early mlx-lm called its files weights.00.safetensors.
_WANTED = ["*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors", "weights*.safetensors"]
_UNWANTED = ["*/*"]


def resolve_model(name_or_path: StrPath) -> Path:
    """Return the folder of a model given as a path, as `owner/name` or as `owner/name@revision`.

    A local path wins, and a file stands for its folder. A model that is whole in the Hugging Face
    cache is used from there without asking the Hub.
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

    cached = _cached_snapshot(name["repo"], name["revision"])
    if cached is not None and (cached / TOKENIZER_FILE).exists():
        return cached
    if cached is None and Path(name["owner"]).is_dir():
        raise FileNotFoundError(f"there is no model folder at {text}")
    try:
        folder = _download(name["repo"], name["revision"])
    except ConnectionError:
        if cached is None:
            raise
        return cached
    # The client falls back on its cache when it has no connection, however little is there.
    if not _is_whole(folder):
        raise FileNotFoundError(
            f"{text} lacks its config or safetensors weights: either its repository has none, or "
            "the download was interrupted and the Hugging Face Hub cannot be reached"
        )
    return folder


def _snapshot(repo: str, revision: str | None, local_files_only: bool) -> Path:
    hub = require("huggingface_hub", "llm")
    return Path(
        hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=_WANTED,
            ignore_patterns=_UNWANTED,
            local_files_only=local_files_only,
        )
    )


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The cached copy, unless an interrupted download left it without some of its weights."""
    with suppress(OSError, ValueError):
        folder = _snapshot(repo, revision, local_files_only=True)
        return folder if _is_whole(folder) else None
    return None


def _is_whole(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        return bool(weight_files(folder)) and (folder / CONFIG_FILE).exists()
    return False


def _download(repo: str, revision: str | None) -> Path:
    errors = require("huggingface_hub.errors", "llm")
    try:
        return _snapshot(repo, revision, local_files_only=False)
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{repo} is gated: accept its terms on the Hugging Face Hub, then set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repo} has no revision {revision!r} on the Hub") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is neither a folder nor a model on the Hugging Face Hub "
            "(a private model needs HF_TOKEN)"
        ) from error
    except Exception as error:
        # Network errors have no common base: the HTTP library changes with the Hub client.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        reason = error.__cause__ or error
        responses = (getattr(each, "response", None) for each in (error, reason))
        if any(getattr(response, "status_code", 0) in (401, 403) for response in responses):
            raise PermissionError(
                f"the Hugging Face Hub refused access to {repo}; check the name, and HF_TOKEN"
            ) from error
        cause = str(reason).strip().partition("\n")[0]
        raise ConnectionError(
            f"cannot reach the Hugging Face Hub for {repo}, which is not in the cache ({cause}); "
            "check the connection, or give a local folder"
        ) from error
