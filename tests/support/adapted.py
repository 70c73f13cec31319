"""Tiny bases of each kind, each with an adapter of a form that export must handle."""

import numpy as np

import pymlxc as mlx
from support import gguf_files, packs, tiny

_NEW = {"add_tokens": ["<new>", '<"""{{>']}
_TIED = {"tie_word_embeddings": True}
#: The architecture, its config and the adapter's.
CASES = {
    "dora": ("llama", {}, {"method": "dora", "target_keys": ["q_proj", "k_proj", "up_proj"]}),
    "added tokens": ("qwen2", _TIED, _NEW),
    "untying": ("llama", _TIED, {"target_keys": ["lm_head", "v_proj"], **_NEW}),
    "own chat format": ("llama", {}, {}),
    "4-bit": ("gemma3", {"query_pre_attn_scalar": 8}, {"target_keys": ["all-linear"]}),
    "gguf": ("llama", {}, {"target_keys": ["q_proj", "embed_tokens"], **_NEW}),
    "experts": ("qwen3_moe", {}, {"target_keys": ["q_proj", "gate_proj", "down_proj"]}),
    "recurrent": ("qwen3_5", {}, {"target_keys": ["all-linear"]}),
}
OWN_FORMAT = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make(folder, case, dtype="bfloat16"):
    """The base's path and the adapter's."""
    architecture, config, settings = CASES[case]
    base = gguf_files.make_model(folder / "base", architecture, config, dtype)
    if case == "4-bit":
        base = mlx.quantize_model_pack(model_path=base, output_path=folder / "4-bit").output_path
    if case == "gguf":
        base = gguf_files.export(base, "q8_0")
    adapter = random_adapter(base, folder / "adapter", **settings)
    if case == "own chat format":
        (adapter / "chat_template.jinja").write_text(OWN_FORMAT)
    return base, adapter


def random_adapter(base, folder, **settings):
    """A new adapter whose every parameter has been moved a little."""
    adapter = mlx.new_lora(mlx.load_model(base), mlx.LoRAConfig(rank=4, **settings))
    rng = np.random.default_rng(0)
    adapter.set_all_params(
        [p + mlx.array(0.05 * rng.standard_normal(p.shape, np.float32)) for p in adapter.values()]
    )
    adapter.save(folder)
    return folder


def with_template(folder, template):
    """A tiny model with this chat template, or with none."""
    model = tiny.make_model(folder)
    settings = packs.read_json(model / "tokenizer_config.json") | {"chat_template": template}
    mlx.common.atomic.write_json(model / "tokenizer_config.json", settings)
    return model


def chat(system, turns):
    """Messages, from texts that are the user's and the assistant's by turns."""
    said = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return [{"role": "system", "content": system}] * bool(system) + said


#: Chat templates with the habits of published ones.
TEMPLATES = {
    "trimming": OWN_FORMAT,
    "default system": "{% if messages[0].role != 'system' %}Help.\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}go:",
    "system last": "{% set s = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[Q]{{ s ~ ': ' if s and loop.last }}{{ m.content }}[/Q]"
    "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}",
    "no system": "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    "{{ m.role }}={{ m.content }}<|im_end|>{% endfor %}assistant=",
    "awkward text": '{% for m in messages %}{{ m.role }}"""\n{{ \'{{ .Prompt }} \\\\n\\x07\\r\' }}'
    '\u00a0\u65e5\U0001f642\t{{ m.content }}<|im_end|>{% endfor %} "',
}
