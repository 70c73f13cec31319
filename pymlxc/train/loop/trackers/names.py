"""The trackers that `report_to` may name, and the check that their libraries are there."""

from collections.abc import Collection
from importlib.util import find_spec

from pymlxc.common.checks import Kind
from pymlxc.common.extras import MissingExtraError

# Each one's package, and what to give pip for it.
_PACKAGES = {"tensorboard": ("tensorboardX", '"pymlxc[tracking]"'), "wandb": ("wandb", "wandb")}
_NAMES = f"names from {', '.join(_PACKAGES)}, or none"


def tracker_names(given: str | Collection[str]) -> list[str]:
    """The names in a list, or in a text with commas, each once. `none` alone is no tracker."""
    words = given.split(",") if isinstance(given, str) else given
    names = list(dict.fromkeys(filter(None, (str(word).strip().lower() for word in words))))
    return [] if names == ["none"] else names


TRACKERS = Kind(
    _NAMES,
    Collection,
    lambda given: set(tracker_names(given)) <= set(_PACKAGES),
    tracker_names,
    "NAME,...",
    _NAMES,
)


def check_trackers(given: str | Collection[str], has_folder: bool) -> None:
    """Raise if a tracker cannot work. It imports nothing, so it is quick enough to come first."""
    for name in tracker_names(given):
        package, requirement = _PACKAGES[name]
        spec = find_spec(package)
        if spec is None or spec.origin is None:  # W&B's own output folder is called wandb too.
            raise MissingExtraError(
                f"reporting to {name} needs the package {package}; "
                f"install it with: pip install {requirement}",
                name=package,
            )
        if name == "tensorboard" and not has_folder:
            raise ValueError("reporting to tensorboard needs checkpoint_dir, for its event files")
