"""The ways in which checkpoints store experts, all read as mlx-lm's three stacks.

Those are `gate_proj`, `up_proj` and `down_proj`, each a module with a weight [experts, out, in].
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from pymlxc import core as mx
from pymlxc.core import DType
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs.families.family import ExpertsForm
from pymlxc.packs.layout import is_other_modality
from pymlxc.packs.view import View

# transformers' suffixes after a stack's name, and mlx-lm's.
SUFFIXES = {"": "weight", "_bias": "bias", "_blocks": "weight", "_scales": "scales"}
JOINED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stacked(views: dict[str, View], form: ExpertsForm) -> dict[str, View]:
    """The tensors, with experts that are stored apart or joined as three stacks."""
    layer = rf"(.*layers\.\d+\.){re.escape(form.module)}\."
    one_expert = re.compile(layer + r"(\d+)\.(\w+\.\w+)")
    all_experts = re.compile(layer + f"({'|'.join(JOINED)})({'|'.join(SUFFIXES)})")
    result: dict[str, View] = {}
    apart: dict[str, dict[int, View]] = defaultdict(dict)
    for name, view in views.items():
        if is_other_modality(name):
            result[name] = view
        elif found := one_expert.fullmatch(name):
            apart[f"{found[1]}{form.stacks}.{found[3]}"][int(found[2])] = view
        elif found := all_experts.fullmatch(name):
            parts, whole = JOINED[found[2]], _rows_first(name, view, form)
            for part, band in zip(parts, _bands(name, whole, len(parts), form), strict=True):
                result[f"{found[1]}{form.stacks}.{part}.{SUFFIXES[found[3]]}"] = band
        else:
            result[name] = view
    return result | {name: _stack(name, each) for name, each in apart.items()}


def band_of(form: ExpertsForm, band: int, count: int, rows: int) -> slice:
    """Which of an expert's `rows` belong to one of the `count` stacks that are joined in them."""
    if form.layout == "interleaved":
        return slice(band, None, count)
    return slice(band * rows // count, (band + 1) * rows // count)


def _stack(name: str, each: dict[int, View]) -> View:
    first = each[min(each)]
    for expert in range(max(each) + 1):
        if expert not in each or each[expert].spec != first.spec:
            raise ValueError(f"expert {expert} of {name} is missing, or unlike the others")
    spec = TensorSpec(first.spec.dtype, (len(each), *first.spec.shape))
    return View(spec, first.file, lambda: mx.stack([each[i].read() for i in sorted(each)]))


def _rows_first(name: str, view: View, form: ExpertsForm) -> View:
    """The tensor as [experts, out, ...]."""
    shape = view.spec.shape
    axes = 4 if name.endswith("_blocks") else 2 if name.endswith("_bias") else 3
    if len(shape) != axes or (axes == 4 and (view.spec.dtype, shape[3]) != (DType.UINT8, 16)):
        raise ValueError(f"{name} is {view.spec.dtype} {list(shape)}, not a stack of experts")
    if axes == 4:  # MXFP4's bytes are MLX's words as they lie.
        words = (*shape[:2], 4 * shape[2])
        return view.then(lambda x: mx.view(x, DType.UINT32).reshape(*words), words, DType.UINT32)
    if form.layout == "interleaved" and name.endswith("_proj"):
        return view.then(lambda x: mx.swapaxes(x, 1, 2), (shape[0], shape[2], shape[1]))
    return view


def _bands(name: str, view: View, count: int, form: ExpertsForm) -> Iterator[View]:
    """The `count` stacks that share each expert's rows."""
    experts, rows, *rest = view.spec.shape
    if rows % count:
        raise ValueError(f"{name} has {rows} rows, which are not those of a gate and an up")
    for band in range(count):
        own = band_of(form, band, count, rows)
        yield view.then(partial(_rows, own), (experts, rows // count, *rest))


def _rows(own: slice, stack: mx.Array) -> mx.Array:
    # A copy, since a slice would keep the whole alive and be copied by every product.
    return mx.contiguous(stack[:, own])
