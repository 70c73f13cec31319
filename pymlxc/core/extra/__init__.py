"""The ops that no language model needs. `import pymlxc` leaves them until one is used."""

from pymlxc.common.exports import publish as _publish
from pymlxc.core.extra.building import (
    atleast_1d as atleast_1d,
    atleast_2d as atleast_2d,
    atleast_3d as atleast_3d,
    bartlett as bartlett,
    blackman as blackman,
    broadcast_arrays as broadcast_arrays,
    diag as diag,
    full_like as full_like,
    hamming as hamming,
    hanning as hanning,
    identity as identity,
    meshgrid as meshgrid,
    tri as tri,
    unflatten as unflatten,
)
from pymlxc.core.extra.contractions import (
    block_masked_mm as block_masked_mm,
    hadamard_transform as hadamard_transform,
    inner as inner,
    kron as kron,
    segmented_mm as segmented_mm,
    tensordot as tensordot,
    trace as trace,
)
from pymlxc.core.extra.custom_kernel import (
    CudaKernel as CudaKernel,
    CudaKernelConfig as CudaKernelConfig,
    MetalKernel as MetalKernel,
    MetalKernelConfig as MetalKernelConfig,
    new_metal_kernel as new_metal_kernel,
    new_metal_kernel_config as new_metal_kernel_config,
)
from pymlxc.core.extra.draws import (
    random_gumbel as random_gumbel,
    random_laplace as random_laplace,
    random_multivariate_normal as random_multivariate_normal,
    random_truncated_normal as random_truncated_normal,
)
from pymlxc.core.extra.gradient import grad as grad
from pymlxc.core.extra.scatters import (
    gather as gather,
    masked_scatter as masked_scatter,
    scatter as scatter,
    scatter_add as scatter_add,
    scatter_max as scatter_max,
    scatter_min as scatter_min,
    scatter_prod as scatter_prod,
    slice_dynamic as slice_dynamic,
    slice_update as slice_update,
    slice_update_add as slice_update_add,
    slice_update_max as slice_update_max,
    slice_update_min as slice_update_min,
    slice_update_prod as slice_update_prod,
)
from pymlxc.core.trees import tree_map as tree_map

_publish(globals())
