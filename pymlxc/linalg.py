"""Linear algebra, with the names and arguments of `mlx.core.linalg`."""

from pymlxc.common.exports import publish as _publish
from pymlxc.core.linalg import (
    LinAlgError as LinAlgError,
    cholesky as cholesky,
    cholesky_inv as cholesky_inv,
    cross as cross,
    eig as eig,
    eigh as eigh,
    eigvals as eigvals,
    eigvalsh as eigvalsh,
    inv as inv,
    lu as lu,
    lu_factor as lu_factor,
    norm as norm,
    pinv as pinv,
    qr as qr,
    solve as solve,
    solve_triangular as solve_triangular,
    svd as svd,
    tri_inv as tri_inv,
)

_publish(globals())
