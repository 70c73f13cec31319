"""AdamW as a pure function, for steps that are compiled, exported or published."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.common.checks import AMOUNT, check_type
from pymlxc.common.settings import check_settings
from pymlxc.core import Array, DType
from pymlxc.core.closure import array_list
from pymlxc.nn.adamw import Moments, advance, check_gradients
from pymlxc.nn.joined import is_narrow, widened

Named = Mapping[str, Array]
_STEP = "adamw.step"


@overload
def adamw_init(params: Named) -> dict[str, Array]: ...
@overload
def adamw_init(params: Sequence[Array]) -> list[Array]: ...
def adamw_init(params: Named | Sequence[Array]) -> Any:
    """The state before the first `adamw_update`: a flat list for a list, and a dict for a dict.

    It holds the count of steps, each parameter's first moment, each second moment, and a float32
    master copy of each 16-bit parameter. In a dict they are `adamw.step`, `adamw.m.NAME`,
    `adamw.v.NAME` and `adamw.master.NAME`.
    """
    named = _named(params, "params")
    wide = [param.astype(DType.FLOAT32) for param in named.values()]
    return _like(params, _state(named, Moments.of(wide), wide))


@overload
def adamw_update(
    params: Named,
    grads: Named,
    state: Named,
    config: AdamWConfig | None = None,
    *,
    learning_rate: float | Array | None = None,
) -> tuple[dict[str, Array], dict[str, Array]]: ...
@overload
def adamw_update(
    params: Sequence[Array],
    grads: Sequence[Array],
    state: Sequence[Array],
    config: AdamWConfig | None = None,
    *,
    learning_rate: float | Array | None = None,
) -> tuple[list[Array], list[Array]]: ...
def adamw_update(
    params: Any,
    grads: Any,
    state: Any,
    config: AdamWConfig | None = None,
    *,
    learning_rate: float | Array | None = None,
) -> tuple[Any, Any]:
    """One AdamW step that changes nothing: it returns the new parameters and the new state.

    Args:
        params, grads: Both lists of arrays, or both dicts of them, with equal shapes.
        state: From `adamw_init(params)`, or from the previous call.
        config: The betas, `eps` and the weight decay.
        learning_rate: Replaces the config's. It may be an array, so a traced step can vary it.

    Example:
        >>> params, grads = [mlx.zeros(1)], [mlx.ones(1)]
        >>> state = mlx.adamw_init(params)
        >>> params, state = mlx.adamw_update(params, grads, state, learning_rate=0.1)
        >>> round(params[0].item(), 3)
        -0.1
    """
    config = AdamWConfig() if config is None else config
    check_type("config", config, AdamWConfig, "for a rate alone, set learning_rate")
    check_settings(config)
    rate = _rate(config.learning_rate if learning_rate is None else learning_rate)
    named = _named(params, "params")
    values = list(named.values())
    slopes = list(_matched(grads, "grads", params, list(named)).values())
    check_gradients(values, slopes)

    shapes = {key: a.shape for key, a in _state(named, Moments(0, values, values), values).items()}
    old = _matched(state, "state", params, list(shapes))
    for key, shape in shapes.items():
        if old[key].shape != shape:
            raise ValueError(f"the state's {key} has shape {old[key].shape}, and needs {shape}")
    m, v = ([old[f"adamw.{group}.{name}"] for name in named] for group in "mv")
    wide = [
        widened(param, old.get(f"adamw.master.{name}", param)).astype(DType.FLOAT32)
        for name, param in named.items()
    ]
    wide, moments = advance(wide, Moments(old[_STEP], m, v), slopes, rate, config)
    new = {name: master.astype(named[name].dtype) for name, master in zip(named, wide, strict=True)}
    return _like(params, new), _like(params, _state(named, moments, wide))


def _state(params: Named, moments: Moments, masters: list[Array]) -> dict[str, Array]:
    return {_STEP: mx.array(moments.updates)} | {
        f"adamw.{group}.{name}": array
        for group, arrays in (("m", moments.m), ("v", moments.v), ("master", masters))
        for name, array in zip(params, arrays, strict=True)
        if group != "master" or is_narrow(params[name])
    }


def _rate(rate: float | Array) -> float | Array:
    if not isinstance(rate, Array):
        AMOUNT.check("learning_rate", rate)
        return rate
    if rate.size != 1:
        raise ValueError(f"learning_rate must be one number, got an array of shape {rate.shape}")
    return rate.astype(DType.FLOAT32).reshape(())


def _named(arrays: Named | Sequence[Array], what: str) -> dict[str, Array]:
    """A dict as it is, and a list by its indices."""
    if isinstance(arrays, Mapping):
        return dict(zip(arrays, array_list(list(arrays.values()), what), strict=True))
    return {str(index): array for index, array in enumerate(array_list(arrays, what))}


def _matched(
    arrays: Named | Sequence[Array], what: str, params: object, keys: list[str]
) -> dict[str, Array]:
    """`arrays` under `keys`: a dict's by name, and a list's by position."""
    given = _named(arrays, what)
    if isinstance(arrays, Mapping) != isinstance(params, Mapping):
        raise TypeError(f"params and {what} must both be lists, or both be dicts")
    if len(given) != len(keys):
        raise ValueError(f"{what} has {len(given)} arrays, and these params need {len(keys)}")
    if not isinstance(arrays, Mapping):
        return dict(zip(keys, given.values(), strict=True))
    if missing := [key for key in keys if key not in given]:
        raise ValueError(f"{what} has no {missing[0]!r}")
    return {key: given[key] for key in keys}


def _like(params: object, arrays: dict[str, Array]) -> dict[str, Array] | list[Array]:
    return arrays if isinstance(params, Mapping) else list(arrays.values())
