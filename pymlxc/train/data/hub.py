"""Data sets on the Hugging Face Hub, named as owner/name[@revision][:subset][:split][slice]."""

import re
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pymlxc.common.extras import MissingExtraError, require
from pymlxc.common.hub_errors import hub_errors
from pymlxc.train.data.record import DataError
from pymlxc.train.data.splits import (
    SPLIT_NAMES,
    Catalogue,
    catalogue_by_name,
    split_files,
    stem_and_suffix,
    whole_split,
)

_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?(?P<words>(:[\w./-]+)*)"
    r"(?P<slice>\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?"
)
_CARD = "README.md"


def is_hub_name(text: str) -> bool:
    """Whether `text` names a data set, and not a local file that may be missing."""
    name = _NAME.fullmatch(text)
    if name is None or Path(text).exists() or Path(name["owner"]).is_dir():
        return False
    return not catalogue_by_name([name["repo"]]) and stem_and_suffix(name["repo"])[1] != ".md"


def hub_files(text: str, split: str) -> list[Path]:
    """Download a split's files, and no others. Without a connection, the cache serves."""
    try:
        return _download(text, split)
    except (ConnectionError, MissingExtraError, PermissionError) as error:
        # The name may as well be a mistyped path.
        kind = PermissionError if isinstance(error, PermissionError) else FileNotFoundError
        raise kind(
            f"there is no file or folder {text}, and it could not be fetched as a data set: {error}"
        ) from error


def hub_rows(text: str, count: Callable[[], int]) -> slice:
    """The rows that a name's slice keeps. Bounds mean what they do in `datasets`.

    `count` gives the split's rows, and is called only for a share or a bound from the end.
    """
    name = _NAME.fullmatch(text)
    assert name is not None
    bounds: list[str | None] = [name["start"], name["stop"]]
    if all(bound is None or bound.isdigit() for bound in bounds):
        return slice(*(bound and min(int(bound), sys.maxsize) for bound in bounds))
    total = count()

    def row(bound: str) -> int:
        number = int(bound.removesuffix("%"))
        if bound.endswith("%") and abs(number) > 100:
            raise ValueError(f"the slice of {text} has {bound}, and a share is at most 100%")
        return round(number * total / 100) if bound.endswith("%") else number

    return slice(*slice(*(bound and row(bound) for bound in bounds)).indices(total))


def _download(text: str, split: str) -> list[Path]:
    name = _NAME.fullmatch(text)
    assert name is not None
    hub = require("huggingface_hub", "data")
    place = {"repo_id": name["repo"], "repo_type": "dataset", "revision": name["revision"]}
    try:
        with hub_errors(text, name["revision"], "data set"):
            names, offline = hub.HfApi().list_repo_files(**place), False
    except (ConnectionError, PermissionError) as error:
        try:
            folder = Path(hub.snapshot_download(**place, local_files_only=True))
        except OSError:
            raise error from None
        names, offline = [p.relative_to(folder).as_posix() for p in folder.rglob("*.*")], True

    def fetch(file: str) -> Path:
        with hub_errors(text, name["revision"], "data set"):
            return Path(hub.hf_hub_download(**place, filename=file, local_files_only=offline))

    card = hub.metadata_load(fetch(_CARD)) if _CARD in names else None
    catalogue = _catalogue_by_card((card or {}).get("configs"), names) or catalogue_by_name(names)
    return list(map(fetch, _choose(catalogue, name["words"].split(":")[1:], split, text)))


def _catalogue_by_card(configs: Any, names: list[str]) -> Catalogue:
    """The files that the card's `configs` list. The default subset is also there as ""."""
    found: dict[tuple[str, str], list[str]] = {}
    data = [name for files in catalogue_by_name(names).values() for name in files]
    for config in configs if isinstance(configs, list) else ():
        subset = str(config.get("config_name", "default")) if isinstance(config, dict) else ""
        for entry in _listed(config.get("data_files")) if subset else ():
            entry = entry if isinstance(entry, dict) else {"path": entry}
            patterns = _listed(entry.get("path"))
            files = [name for name in data if any(fnmatch(name, each) for each in patterns)]
            is_default = config.get("default") or subset == "default"
            for key in [subset, ""] if is_default else [subset]:
                found.setdefault((key, str(entry.get("split", "train"))), []).extend(files)
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _choose(catalogue: Catalogue, words: list[str], split: str, text: str) -> list[str]:
    choices = ", ".join(sorted({":".join(filter(None, key)) for key in catalogue})[:30])
    matching = {key: files for key, files in catalogue.items() if set(words) <= set(key)}
    subsets = {subset for subset, _ in matching}
    if "" in subsets or len(subsets) == 1:
        matching = {key: files for key, files in matching.items() if key[0] == min(subsets)}
        (_, only), *others = matching
        # A split that is named, or is the only one, serves whichever split is wanted.
        if only in words or not (others or split == "valid" or only in SPLIT_NAMES["valid"]):
            return whole_split(list(matching[min(subsets), only]), text)
        if files := split_files(matching, split, text):
            return files
    raise NoSuchSplitError(
        f"{text} has no single {split} split; add a colon and one of: {choices}"
        if choices
        else f"{text} holds no JSON, CSV, Parquet, Arrow or text files"
    )


class NoSuchSplitError(DataError):
    """The data set is there, but the name does not single out a split of it."""
