"""setuptools' build backend, plus the MLX wheel that this machine's provider is built against."""

from typing import Any

import target
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    requirements = target.build_requirements()
    target.compiler()  # Fail before anything large is downloaded.
    return requirements


get_requires_for_build_editable = get_requires_for_build_wheel
