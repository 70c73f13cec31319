"""Arrays that cross processes, with the names and arguments of `mlx.core.distributed`."""

from pymlxc.common.exports import publish as _publish
from pymlxc.core.distributed import (
    Group as Group,
    all_gather as all_gather,
    all_max as all_max,
    all_min as all_min,
    all_sum as all_sum,
    init as init,
    is_available as is_available,
    recv as recv,
    recv_like as recv_like,
    send as send,
    sum_scatter as sum_scatter,
)

_publish(globals())
