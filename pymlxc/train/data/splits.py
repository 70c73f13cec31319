"""Which of a folder's or a repository's files make up a split."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from pymlxc.train.data.record import DataError

#: The files of each (subset, split).
Catalogue = Mapping[tuple[str, str], Sequence[str]]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".tab", ".parquet", ".arrow", ".txt")
SPLIT_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev")}
_SHARD = re.compile(r"[-_.]\d+(-of-(?P<count>\d+)(-\w+)?)?$")
_NOT_DATA = ("dataset_info", "dataset_infos", "dataset_dict", "state", "license", "readme")


def stem_and_suffix(name: str) -> tuple[str, str]:
    """A file's name in lower case, without any suffix for compression."""
    path = PurePosixPath(name.lower())
    path = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    return path.stem, path.suffix


def catalogue_by_name(names: Iterable[str]) -> Catalogue:
    """Files such as train.jsonl, main/train-00000-of-00002.parquet and train/data-0.arrow."""
    found: dict[tuple[str, str], list[str]] = {}
    for name in sorted(names):
        stem, suffix = stem_and_suffix(name)
        *folders, _ = name.split("/")
        if suffix not in _SUFFIXES or stem in _NOT_DATA or "/." in f"/{name}":
            continue
        if stem.startswith("cache-"):  # what the datasets library has computed from a split
            continue
        split = _SHARD.sub("", stem)
        if folders and folders[-1].lower() in (
            *SPLIT_NAMES["train"],
            *SPLIT_NAMES["valid"],
            "test",
        ):
            split = folders.pop().lower()
        subset = "/".join(folder for folder in folders if folder != "data")
        found.setdefault((subset, split), []).append(name)
    return found


def split_files(catalogue: Catalogue, split: str, where: str) -> list[str]:
    """The files of the "train" or "valid" split, or none."""
    keys = [key for key in catalogue if key[1] in SPLIT_NAMES[split]]
    return whole_split([name for key in keys for name in catalogue[key]], where, len(keys) > 1)


def whole_split(names: list[str], where: str, rivals: bool = False) -> list[str]:
    """`names`, unless they are alternatives to choose from, or shards of which some are missing."""
    if rivals or len({stem_and_suffix(name)[1] for name in names}) > 1 or _has_twins(names):
        raise DataError(f"{where} holds {' and '.join(names[:6])}; name the file that you mean")
    shard = _SHARD.search(stem_and_suffix(names[0])[0]) if names else None
    if shard and shard["count"] and int(shard["count"]) > len(names):
        raise DataError(f"{where} holds only {len(names)} of the shards that {names[0]} counts")
    return names


def _has_twins(names: list[str]) -> bool:
    return len({(Path(name).parent, stem_and_suffix(name)[0]) for name in names}) < len(names)


def folder_files(folder: Path, split: str) -> list[Path]:
    """A split's files in a folder. Those named exactly so win, then those nearest the top."""
    top = [path.name for path in folder.iterdir() if path.is_file()]
    exact = [name for name in top if stem_and_suffix(name)[0] in SPLIT_NAMES[split]]
    inner = (folder / name for name in ("data", *SPLIT_NAMES[split]))
    below = [path.relative_to(folder).as_posix() for each in inner for path in each.glob("**/*")]
    for names in ([n for n in exact if stem_and_suffix(n)[1] != ".txt"], top, below):
        if found := split_files(catalogue_by_name(names), split, f"the folder {folder}"):
            return [folder / name for name in found]
    if split == "train" and "state.json" in top:  # one split, from Dataset.save_to_disk
        return [folder / name for name in catalogue_by_name(top).get(("", "data"), ())]
    return []


def held_out(count: int, share: float, seed: int) -> NDArray[np.bool_]:
    """Marks a seeded `share` of `count` samples, leaving at least one on each side."""
    if count < 2:
        raise DataError("a share for validation needs at least 2 usable samples")
    size = min(max(round(share * count), 1), count - 1)
    chosen: NDArray[np.bool_] = np.random.default_rng([seed, count]).permutation(count) < size
    return chosen
