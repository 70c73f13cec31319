"""Long graphs of one kernel, whose result is plain to see."""

from pymlxc.nn.fused import residual_sum


def times(count, x):
    """`count * x` by one kernel fewer than that."""
    total = x
    for _ in range(count - 1):
        total = residual_sum(total, x)
    return total
