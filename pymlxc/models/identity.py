"""What tells one model from another, for a run that must go on with the same."""

import hashlib
from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.models.decoder import Decoder

# These say how a model was saved, and not what it computes.
_BOOKKEEPING = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}


def model_identity(model: Decoder, owner: str) -> dict[str, Any]:
    """Each entry of the config and a hash of all weights, under keys such as `OWNER's weights`."""
    digest = hashlib.sha256()
    with mx.using_device(model.device):
        for name, tensor in sorted(model.parameters().items()):
            digest.update(name.encode() + _row_sums(tensor).bytes())
    values = {key: value for key, value in model.config.raw.items() if key not in _BOOKKEEPING}
    values["weights"] = digest.hexdigest()
    return {f"{owner}'s {key}": value for key, value in values.items()}


def _row_sums(tensor: Array) -> Array:
    """Sums of each row's bits. Integers add alike on every device, in one pass over the memory."""
    if tensor.ndim < 2:  # A bias is held in the dtype that the device computes in.
        return tensor.astype(DType.FLOAT32)
    fills_words = tensor.dim(-1) * tensor.dtype.itemsize % 4 == 0
    return mx.sum(mx.view(tensor, DType.UINT32 if fills_words else DType.UINT8), -1)
