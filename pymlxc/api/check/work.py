"""What is computed on a model, on the default device, to be compared with another run."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.api.check.cases import VOCABULARY, Case
from pymlxc.api.models.loading import LoadConfig, load_internal
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.api.sft import SFTConfig, train_sft
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.core import Array
from pymlxc.models.batch import TokenRow
from pymlxc.models.step import TokenStep
from pymlxc.nn import Linear
from pymlxc.nn.adamw import Moments, advance, norm_of
from pymlxc.nn.joined import flattened
from pymlxc.tuning.full import FullTuning
from pymlxc.tuning.settings import ALL_LINEAR, LoRASettings
from pymlxc.tuning.trainable import Trainable

Results = dict[str, NDArray[Any]]

_IDS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 40), dtype=np.int32)
_IDS[:, :6] = _IDS[0, :6]  # Rows that begin alike share work.
_ROWS = [ids[:length] for ids, length in zip(_IDS, (40, 19, 12), strict=True)]
_ADAPTER = LoRAConfig(target_keys=[ALL_LINEAR])
_STEPS = 12


def one_step(path: Path, case: Case, dtype: str | None) -> Results:
    """A loss and its gradients, an update, and the logits of a prompt and of one more token."""
    model = load_internal(path, LoadConfig(dtype=dtype))
    trainable: Trainable
    if case.is_full:
        trainable = FullTuning(model, LoRASettings(method="full"))
    else:
        trainable = model.apply_lora(_ADAPTER)
        trainable.assign(_random_like(trainable.values()))  # A new B is 0, which hides errors.
    names, params = list(trainable.parameters()), trainable.values()
    batch = model.make_batch(
        [TokenRow(ids, np.ones(len(ids), np.float32)) for ids in _ROWS], case.pack_length
    )

    def loss(values: list[Array]) -> list[Array]:
        with trainable.using(values):
            return [model.loss_sum(batch)]

    working = [param.astype(trainable.working_dtype()) for param in params]
    (total,), grads = mx.value_and_grad(loss, *range(len(params))).apply(*working)
    found = {"the loss": total}
    found |= {f"the gradient of {name}": grad for name, grad in zip(names, grads, strict=True)}
    found["the weights end to end"] = flattened(params)[0]
    # AdamW divides by the gradient's size, so it is given one that every run has exactly.
    start = _random_like(params[:1])
    updated, moments = advance(start, Moments.of(start), _random_like(start), 0.1, AdamWConfig())
    found |= {"the update": updated[0], "the moments": moments.v[0], "the norm": norm_of(params)}
    caches, step = model.generation_cache(), TokenStep(model)
    for name, tokens in {"a prompt": _IDS[:1, :-1], "a token": _IDS[:1, -1:]}.items():
        found[f"the logits of {name}"] = step.next_logits(mx.from_numpy(tokens), caches, None)
    return {name: array.astype(mx.DTYPE_FLOAT32).numpy() for name, array in found.items()}


def large_products() -> Results:
    """Products that a CPU cuts otherwise than a tiny model's: with shared packing, or in slices."""
    rng = np.random.default_rng(0)
    found: dict[str, Array] = {}
    for name, (rows, outputs) in {"many rows": (1600, 100), "a wide head": (30, 16_400)}.items():
        x, weight, slope = (
            mx.from_numpy(rng.standard_normal(shape, np.float32))
            for shape in ((rows, 70), (outputs, 70), (rows, outputs))
        )
        (y,), (gradient,) = mx.vjp(partial(_projected, Linear(weight)), [x], [slope])
        found |= {f"the product of {name}": y, f"the gradient of {name}": gradient}
    return {name: array.numpy() for name, array in found.items()}


def _projected(layer: Linear, inputs: list[Array]) -> list[Array]:
    return [layer.forward(inputs[0])]


def training_run(path: Path) -> Results:
    """The losses of a short run of the real trainer."""
    config = SFTConfig(lora=_ADAPTER, learning_rate=5e-3, epochs=_STEPS, batch_size=len(_ROWS))
    rows = [{"input_ids": ids.tolist()} for ids in _ROWS]
    return {"the losses": np.array(train_sft(load_internal(path), rows, config).losses)}


def _random_like(arrays: list[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [mx.array(0.03 * rng.standard_normal(x.shape), mx.DTYPE_FLOAT32) for x in arrays]
