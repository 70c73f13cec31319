"""How transformers' and mlx-lm's files differ for a model with recurrent layers.

mlx-lm turns a convolution from [C, 1, K] to [C, K, 1]. To a Qwen's norms it also adds the 1 that
transformers adds when it runs.
"""

from collections.abc import Mapping

from pymlxc.core.tensorfile import TensorSpec


def is_convolution(name: str) -> bool:
    """Whether a tensor holds the taps of a recurrent layer."""
    return name.endswith((".linear_attn.conv1d.weight", ".conv.conv.weight"))


def is_offset_norm(name: str) -> bool:
    """Whether a family's `norm_offset` applies to a tensor."""
    return name.endswith("norm.weight") and not name.endswith(".linear_attn.norm.weight")


def is_converted(specs: Mapping[str, TensorSpec]) -> bool:
    """Whether the tensors are in mlx-lm's layout, which it too tells by the convolutions."""
    return any(is_convolution(name) and specs[name].shape[-1:] == (1,) for name in specs)
