"""Learning-rate schedules: a linear warm-up, then a constant or a falling course."""

import math

from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.shares import steps_of


def learning_rate_at(settings: RunSettings, step: int, total_steps: int) -> float:
    """The rate of `step` (from 0) in a run of `total_steps`.

    Warm-up reaches the peak on its last step, so no step is wasted on a rate of 0. Decay starts
    from the peak and would reach `final_lr_ratio` of it one step after its end.
    """
    peak, warmup = settings.peak_learning_rate(), steps_of(settings.warmup_steps, total_steps)
    if step < warmup:
        if (start := settings.warmup_start) is None or warmup == 1:
            return peak * (step + 1) / warmup
        return peak * (start + (1 - start) * step / (warmup - 1))
    if settings.schedule == "constant":
        return peak
    length = settings.decay_steps or max(total_steps - warmup, 1)
    done = min((step - warmup) / length, 1)
    if settings.schedule == "step":
        left = settings.decay_factor ** ((step - warmup) // length)
    else:
        left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return peak * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * left)
