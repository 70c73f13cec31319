"""Several Linear layers on one input, with a backward pass written out for GPUs.

A GPU step is bound as much by the number of kernels as by their work. Automatic differentiation
spends kernels on scaling and on adding up the input's gradients; here the products do both.
"""

from collections.abc import Sequence

from pymlxc import core as mx
from pymlxc.core import Array, kernels, trace
from pymlxc.nn.linear import Linear
from pymlxc.nn.lora import LoRALinear, working_dtype


def project_together(x: Array, layers: Sequence[Linear]) -> list[Array]:
    """`[layer.forward(x) for layer in layers]`."""
    if not (kernels.training_on_gpu() and all(_is_simple(layer, x) for layer in layers)):
        return [layer.forward(x) for layer in layers]
    outputs = _project_rows(x.reshape(-1, x.dim(-1)), layers)
    return [output.reshape(*x.shape[:-1], -1) for output in outputs]


def _is_simple(layer: Linear, x: Array) -> bool:
    lora, weight = layer.lora, layer.weight
    if lora is not None and (lora.dropout or working_dtype(x.dtype) is not x.dtype):
        return False
    return weight.dtype is x.dtype and layer.bias is None and not trace.is_traced(weight)


def _project_rows(x: Array, layers: Sequence[Linear]) -> list[Array]:
    weights = [layer.weight for layer in layers]
    adapted: list[tuple[int, LoRALinear]] = [
        (index, layer.lora) for index, layer in enumerate(layers) if layer.lora is not None
    ]
    scales = [(index, lora.scale) for index, lora in adapted]

    def forward(inputs: list[Array]) -> list[Array]:
        """[x, *each A and B] -> [*each layer's output, *each x @ A.T]."""
        x, outputs = inputs[0], [inputs[0] @ weight.T for weight in weights]
        lows = [x @ a.T for a in inputs[1::2]]
        for (index, scale), low, b in zip(scales, lows, inputs[2::2], strict=True):
            outputs[index] = mx.addmm(outputs[index], low, b.T, scale)
        return [*outputs, *lows]

    def backward(inputs: list[Array], seeds: list[Array], outputs: list[Array]) -> list[Array]:
        x, lows = inputs[0], outputs[len(weights) :]
        terms = [(seed, weight, 1.0) for seed, weight in zip(seeds, weights, strict=False)]
        grads = []
        for (index, scale), low, a, b in zip(scales, lows, inputs[1::2], inputs[2::2], strict=True):
            d_low = seeds[index] @ b
            terms.append((d_low, a, scale))
            # With beta 0, the first argument only lends its shape.
            grads.append(mx.addmm(a, d_low.T, x, scale, 0.0))
            grads.append(mx.addmm(b, seeds[index].T, low, scale, 0.0))
        dx = terms[0][0] @ terms[0][1]
        for left, right, scale in terms[1:]:
            dx = mx.addmm(dx, left, right, scale)
        return [dx, *grads]

    params = [p.astype(x.dtype) for _, lora in adapted for p in lora.trainable_params()]
    return mx.custom_vjp(forward, backward)([x, *params])[: len(layers)]
