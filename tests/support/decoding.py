"""Small steps that the model tests share."""

import numpy as np

from pymlxc import core as mx
from pymlxc.api.models import LoRAConfig, training_model
from support import tiny


def random_ids(*shape, seed=0):
    """Ordinary tokens of the tiny vocabulary."""
    low = len(tiny.SPECIAL_TOKENS)
    return np.random.default_rng(seed).integers(low, tiny.VOCAB_SIZE, shape, dtype=np.int32)


def logits_of(model, ids, caches=None):
    """The logits [B, L, V] for ids [B, L] or [L], as float32 NumPy."""
    tokens = mx.from_numpy(np.atleast_2d(np.asarray(ids, np.int32)))
    return training_model(model).forward(tokens, caches).astype(mx.DTYPE_FLOAT32).numpy()


def greedy_by_full_passes(model, prompt, count):
    """Greedy ids from one uncached pass for each token, ending before a stop token."""
    ids = list(prompt)
    for _ in range(count):
        token = int(logits_of(model, ids)[0, -1].argmax())
        if token in training_model(model).stop_ids:
            break
        ids.append(token)
    return ids[len(prompt) :]


def ids_of(tokens):
    return [token.id for token in tokens]


def active_adapter(model, seed=0, **settings):
    """Attach an adapter with random A and B, so that it changes the model."""
    adapter = training_model(model).apply_lora(LoRAConfig(**settings))
    rng = np.random.default_rng(seed)
    adapter.set_all_params(
        [
            mx.from_numpy(0.1 * rng.standard_normal(param.shape, np.float32)).astype(param.dtype)
            for param in adapter.all_trainable_params()
        ]
    )
    return adapter


def quantize_in_place(folder, bits, group_size=32):
    """Turn every matrix of a tiny pack into MLX's affine format."""
    tensors = {}
    for name, values in tiny.load_weights(folder / "model.safetensors").items():
        if values.ndim != 2:
            tensors[name] = values
            continue
        parts = mx.quantize(mx.from_numpy(values), group_size, bits)
        for suffix, part in zip(("weight", "scales", "biases"), parts, strict=True):
            tensors[name.removesuffix("weight") + suffix] = part.numpy()
    tiny.save_weights(folder / "model.safetensors", tensors)
    tiny.edit_json(folder / "config.json", quantization={"group_size": group_size, "bits": bits})
    return folder


def chain_model(folder, successors, **config):
    """A Llama whose likeliest next token is `successors[last token]`, for up to 64 tokens."""
    tiny.make_model(folder, **config)
    weights = tiny.load_weights(folder / "model.safetensors")
    for name, values in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            values[:] = 0
    for feature, (token, successor) in enumerate(successors.items()):
        weights["model.embed_tokens.weight"][token] = np.eye(64)[feature]
        weights["lm_head.weight"][successor, feature] = 4
    tiny.save_weights(folder / "model.safetensors", weights)
    return folder
