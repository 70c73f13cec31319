"""What each method of merging reads, apart from `packs` so that `--help` loads no native code."""

from typing import NamedTuple

from pymlxc.common.checks import COUNT, FRACTION, NUMBER, Kind


class MergeSetting(NamedTuple):
    """A setting that only the methods `readers` read."""

    kind: Kind
    cli_default: float
    readers: tuple[str, ...]
    help: str


MERGE_SETTINGS = {
    "t": MergeSetting(FRACTION, 0.5, ("slerp",), "0 is the first model and 1 the second"),
    "density": MergeSetting(FRACTION, 0.5, ("ties", "dare"), "the share of changes to keep"),
    "scale": MergeSetting(NUMBER, 1.0, ("ties", "dare"), "multiplies the merged change"),
    "seed": MergeSetting(COUNT, 0, ("dare",), "the random seed"),
}
#: The methods that read the sources' weights.
WEIGHTED = ("linear", "ties", "dare")
