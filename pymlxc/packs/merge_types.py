"""The options of a merge with their checks, and its result and provenance."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from pymlxc import core as mx
from pymlxc.common.merge_settings import MERGE_SETTINGS, WEIGHTED
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.packs import output
from pymlxc.packs.layout import WEIGHT_FILE
from pymlxc.packs.pack_types import ModelPack


class ModelMergeMethod(str, Enum):
    """How the models' tensors are combined."""

    LINEAR = "linear"
    SLERP = "slerp"
    TIES = "ties"
    DARE = "dare"


MODEL_MERGE_LINEAR = ModelMergeMethod.LINEAR
MODEL_MERGE_SLERP = ModelMergeMethod.SLERP
MODEL_MERGE_TIES = ModelMergeMethod.TIES
MODEL_MERGE_DARE = ModelMergeMethod.DARE
NEED_A_BASE = (MODEL_MERGE_TIES, MODEL_MERGE_DARE)


@dataclass
class ModelMergeSource:
    """A model or adapter to merge. When every weight is zero, the shares are equal."""

    path: StrPath
    weight: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class ModelMergeOptions:
    """What to merge, and how.

    `t` is SLERP's position between its two sources. TIES and DARE work on the sources' changes
    from `base_path`: they keep `density` of them and multiply the merged change by `scale`, and
    DARE draws from `seed`. `dtype` defaults to that of the sources.
    """

    sources: list[ModelMergeSource] = field(default_factory=list)
    output_path: StrPath = ""
    method: ModelMergeMethod | str = field(default=MODEL_MERGE_LINEAR, metadata=OMITEMPTY)
    t: float = field(default=0.0, metadata=OMITEMPTY)
    allow_architecture_mismatch: bool = field(default=False, metadata=OMITEMPTY)
    allow_tokenizer_mismatch: bool = field(default=False, metadata=OMITEMPTY)
    allow_tensor_mismatch: bool = field(default=False, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    base_path: StrPath = field(default="", metadata=OMITEMPTY)
    density: float = 0.5
    scale: float = 1.0
    seed: int = 0
    dtype: mx.DType | str | None = field(default=None, metadata=OMITEMPTY)


@dataclass
class ModelMergeResult:
    """The merged pack. `skipped_tensors` did not match, and were copied from the first source."""

    output_path: str
    weight_path: str
    provenance_path: str
    method: ModelMergeMethod
    t: float = field(metadata=OMITEMPTY)
    sources: list[ModelPack]
    pack: ModelPack
    tensor_count: int
    merged_tensors: int
    copied_tensors: int = field(metadata=OMITEMPTY)
    skipped_tensors: list[str] = field(metadata=OMITEMPTY)


@dataclass
class ModelMergeProvenance:
    """The content of model_merge_provenance.json; the last four fields are for TIES and DARE."""

    version: int = output.PROVENANCE_VERSION
    method: ModelMergeMethod = MODEL_MERGE_LINEAR
    t: float = field(default=0.0, metadata=OMITEMPTY)
    sources: list[ModelMergeSource] = field(default_factory=list)
    source_packs: list[ModelPack] = field(default_factory=list)
    output_weight: str = WEIGHT_FILE
    merged_tensors: int = 0
    copied_tensors: int = field(default=0, metadata=OMITEMPTY)
    skipped_tensors: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    labels: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)
    base_pack: ModelPack | None = field(default=None, metadata=OMITEMPTY)
    density: float = field(default=0.0, metadata=OMITEMPTY)
    scale: float = field(default=0.0, metadata=OMITEMPTY)
    seed: int = field(default=0, metadata=OMITEMPTY)


def source_weights(sources: Sequence[ModelMergeSource]) -> list[float]:
    """The sources' weights, or equal shares if all are zero."""
    if not all(isinstance(source, ModelMergeSource) for source in sources):
        raise TypeError("each source must be a ModelMergeSource(path, weight)")
    weights = [float(source.weight) for source in sources]
    if not all(map(math.isfinite, weights)):
        raise ValueError(f"merge weights must be finite, got {weights}")
    return weights if any(weights) else [1 / len(weights)] * len(weights)


def check_options(options: ModelMergeOptions) -> None:
    """Raise unless the options suit their method. Warn of any that it ignores, and reset those."""
    count, name = len(options.sources), ModelMergeMethod(options.method).value
    if count < 2 or (options.method == MODEL_MERGE_SLERP and count > 2):
        wanted = "exactly" if options.method == MODEL_MERGE_SLERP else "at least"
        raise ValueError(f"a {name} merge needs {wanted} two models, got {count}")
    weights = source_weights(options.sources)
    # In floating point, 0.1 + 0.2 - 0.3 is not quite zero.
    cancel_out = abs(math.fsum(weights)) <= 1e-9 * max(map(abs, weights))
    if cancel_out and options.method != MODEL_MERGE_SLERP:
        raise ValueError("merge weights are divided by their sum, which must not be zero")
    if not 0 <= options.t <= 1:
        raise ValueError(f"t must be from 0 to 1, got {options.t}")
    if bool(options.base_path) != (options.method in NEED_A_BASE):
        need = "takes no base model" if options.base_path else "needs the sources' base model"
        raise ValueError(f"a {name} merge {need} (base_path, or --base)")
    if not 0 < options.density <= 1:
        raise ValueError(f"density must be above 0 and at most 1, got {options.density}")
    if not math.isfinite(options.scale):
        raise ValueError(f"scale must be finite, got {options.scale}")
    if not isinstance(options.seed, int) or options.seed < 0:
        raise ValueError(f"seed must be a whole number, 0 or more, got {options.seed!r}")
    _reset_unread(options, name)


def _reset_unread(options: ModelMergeOptions, method: str) -> None:
    """The result and the provenance must not name a setting that played no part."""
    for name, setting in MERGE_SETTINGS.items():
        default = getattr(ModelMergeOptions, name)
        if method not in setting.readers and getattr(options, name) != default:
            readers = " or ".join(setting.readers)
            notice = f"{name} has no effect on a {method} merge; it is for the method {readers}"
            warnings.warn(notice, stacklevel=4)
            setattr(options, name, default)
    if method not in WEIGHTED and any(source.weight for source in options.sources):
        notice = f"the sources' weights have no effect on a {method} merge; set t instead"
        warnings.warn(notice, stacklevel=4)
        options.sources = [replace(source, weight=0.0) for source in options.sources]
