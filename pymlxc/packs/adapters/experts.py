"""Adapters on experts, between our three stacks and PEFT's two parameters.

A pair for a stack is A [experts, rank, in] and B [experts, out, rank], as in mlx-lm. PEFT has one
for `gate_up_proj`, whose rows only the model can tell apart, and one for `down_proj`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.packs.adapters.weights import AdapterWeights
from pymlxc.packs.experts import JOINED, band_of
from pymlxc.packs.families import FAMILIES
from pymlxc.packs.families.family import ExpertsForm

Pair = tuple[Array, Array]
# In the key of a pair that is still PEFT's, this stands between the module and the parameter.
PARAMETER = ".parameter."

_FORMS = {family.experts for family in FAMILIES.values()}
_LAYER = r"(model\.layers\.\d+\.)"
_OF_PARAMETER = re.compile(rf"{_LAYER}(.*experts){re.escape(PARAMETER)}(\w+)")
_OF_ONE_EXPERT = re.compile(rf"{_LAYER}(.*experts)\.(\d+)\.(\w+)")


def needs_model(weights: AdapterWeights) -> bool:
    """Whether it has pairs for experts in one of PEFT's forms."""
    return any(PARAMETER in key or _OF_ONE_EXPERT.fullmatch(key) for key in weights.pairs)


def as_stacks(weights: AdapterWeights, shapes: Mapping[str, tuple[int, ...]]) -> AdapterWeights:
    """The adapter with PEFT's pairs as those of the stacks among a model's `shapes`."""
    pairs, scales = dict(weights.pairs), dict(weights.scales)
    apart: dict[str, dict[int, Pair]] = defaultdict(dict)
    for key, (a, b) in weights.pairs.items():
        found = _OF_PARAMETER.fullmatch(key) or _OF_ONE_EXPERT.fullmatch(key)
        if not found or not (form := _form_in(shapes, found[1], found[2])):
            continue
        stacks, scale = found[1] + form.stacks, scales[key]
        if found.re is _OF_PARAMETER:
            for band, part in enumerate(parts := JOINED[found[3]]):
                own = band_of(form, band, len(parts), b.dim(1))
                pairs[f"{stacks}.{part}"] = a, mx.contiguous(b[:, own])
                scales[f"{stacks}.{part}"] = scale
        elif int(found[3]) < shapes.get(stack := f"{stacks}.{found[4]}", (0,))[0]:
            common = scales.setdefault(stack, scale or 1.0)
            apart[stack][int(found[3])] = a, b * (scale / common)
        else:
            continue
        del pairs[key], scales[key]
    for stack, each in apart.items():
        if len({(a.shape, b.shape) for a, b in each.values()}) > 1:
            raise ValueError(f"the experts of {stack} must have the same rank and shape")
        a, b = each[min(each)]
        every = [each.get(expert, (a, mx.zeros_like(b))) for expert in range(shapes[stack][0])]
        pairs[stack] = mx.stack([a for a, _ in every]), mx.stack([b for _, b in every])
    return replace(weights, pairs=pairs, scales=scales)


def as_parameters(weights: AdapterWeights) -> AdapterWeights:
    """The inverse of `as_stacks`. The ranks of a gate and an up add up."""
    pairs, scales = dict(weights.pairs), dict(weights.scales)
    for key in weights.pairs:
        for form in _FORMS if key in pairs else ():
            if found := re.fullmatch(rf"{_LAYER}{re.escape(form.stacks)}\.(\w+)", key):
                joined = next(name for name in JOINED if found[2] in JOINED[name])
                stacks = [f"{found[1]}{form.stacks}.{part}" for part in JOINED[joined]]
                parameter, scale = found[1] + form.module + PARAMETER + joined, scales[key] or 1.0
                own = {
                    band: (pairs[stack][0], pairs.pop(stack)[1] * (scales.pop(stack) / scale))
                    for band, stack in enumerate(stacks)
                    if stack in pairs
                }
                pairs[parameter], scales[parameter] = _joined(own, len(stacks), form), scale
                break
    return replace(weights, pairs=pairs, scales=scales)


def flattened(a: Array, b: Array) -> Pair:
    """As PEFT stores a stack's pair: A [experts * rank, in] and B [out, rank * experts]."""
    return a.reshape(-1, a.dim(-1)), b.transpose(1, 2, 0).reshape(b.dim(1), -1)


def unflattened(a: Array, b: Array, rank: int) -> Pair:
    """The inverse of `flattened`. Matrices that cannot be such a pair are left as they are."""
    if a.ndim != 2 or b.ndim != 2 or a.dim(0) != b.dim(1) or a.dim(0) % rank:
        return a, b
    return a.reshape(-1, rank, a.dim(1)), b.reshape(b.dim(0), rank, -1).transpose(2, 0, 1)


def is_stack(key: str) -> bool:
    """Whether a key is that of all of a layer's experts, in our form or in PEFT's."""
    return PARAMETER in key or key.rpartition(".")[0].endswith(tuple(f.stacks for f in _FORMS))


def is_bare_router(key: str) -> bool:
    """Whether transformers holds a layer as a bare weight, which PEFT adapts as a parameter."""
    return key.endswith((".mlp.gate", ".mlp.router"))


def _form_in(names: Collection[str], layer: str, module: str) -> ExpertsForm | None:
    fitting = (form for form in _FORMS if form.module == module)
    return next((form for form in fitting if f"{layer}{form.stacks}.down_proj" in names), None)


def _joined(bands: Mapping[int, Pair], count: int, form: ExpertsForm) -> Pair:
    """One pair for `count` bands of rows, in which each given pair reaches only its own."""
    blocks = []
    for band, (_, b) in bands.items():
        blocks.append(mx.zeros((b.dim(0), count * b.dim(1), b.dim(2)), b.dtype))
        blocks[-1][:, band_of(form, band, count, count * b.dim(1))] = b
    return mx.concatenate([a for a, _ in bands.values()], 1), mx.concatenate(blocks, 2)
