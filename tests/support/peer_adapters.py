"""Adapters that PEFT and mlx-lm make and save, with made-up values in place of training."""

import copy
import json

from support import peer_logits as logits

_TRAINED = ("lora_B", "lora_embedding_A", "magnitude", "tokens_delta", "modules_to_save")


def train_with_peft(model, folder, vocab_size=None, **settings):
    """Returns the logits with the adapter."""
    import peft
    import torch

    torch.manual_seed(0)
    base = logits.load_transformers(model)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = copy.deepcopy(settings)  # PEFT edits the lists
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", **settings})
    tuned = peft.get_peft_model(base, config)
    for name, parameter in tuned.named_parameters():
        if parameter.requires_grad and any(part in name for part in _TRAINED):
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return logits.of_torch_model(tuned)


def train_with_mlx_lm(model, folder, num_layers, use_dora=False, **settings):
    """Returns the logits with the adapter."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    mx.random.seed(0)
    lora = {"rank": 4, "scale": 20.0, "dropout": 0.0, **settings}
    tuned, _ = load_model(model)
    tuned.freeze()
    linear_to_lora_layers(tuned, num_layers, lora, use_dora)
    weights = dict(tree_flatten(tuned.trainable_parameters()))
    trained = {k: v for k, v in weights.items() if k.endswith((".lora_b", ".m"))}
    weights |= {k: v + 0.01 * mx.random.normal(v.shape) for k, v in trained.items()}
    tuned.load_weights(list(weights.items()), strict=False)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    kind = "dora" if use_dora else "lora"
    config = {"fine_tune_type": kind, "num_layers": num_layers, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return logits.of_mlx_model(tuned)
