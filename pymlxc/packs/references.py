"""A model's name in saved files: `owner/name@commit` for one from the Hub, or else its path."""

import os
import re
from contextlib import suppress

from pymlxc.common.extras import require
from pymlxc.common.records import StrPath

_IN_CACHE = re.compile(
    r"(?P<cache>.*)/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})"
    r"(/(.*/)?(?P<gguf>[\w.+-]+\.gguf))?/?"
)
_WITH_REVISION = re.compile(r"(\w[\w.-]*/\w[\w.:+-]*)@([\w./-]+)")


def model_reference(root: StrPath) -> str:
    """The name by which the model at `root` is found again, from any working directory."""
    path = os.path.abspath(root)
    if found := _IN_CACHE.fullmatch(path):
        with suppress(ImportError, OSError):
            # A copy in another cache would not be found by its name.
            cache = require("huggingface_hub.constants", "llm").HF_HUB_CACHE
            if os.path.samefile(found["cache"], cache):
                return hub_reference(path)
    return path


def hub_reference(name: str) -> str:
    """The Hub's name for a path in any Hugging Face cache. Other names stay as they are."""
    if not (found := _IN_CACHE.fullmatch(name)):
        return name
    file = f":{found['gguf']}" if found["gguf"] else ""
    return f"{found['owner']}/{found['name']}{file}@{found['commit']}"


def name_and_revision(name: str) -> tuple[str, str | None]:
    """A model's name as other programs write it, which keep the Hub's revision apart."""
    name = hub_reference(name)
    return (found[1], found[2]) if (found := _WITH_REVISION.fullmatch(name)) else (name, None)
