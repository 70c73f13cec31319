"""Peak memory of fusing, and of the other streaming commands, on a 1.35B-parameter random Llama.

That is ten times SmolLM2-135M. The pack and one output need 5.4 GB in a temporary folder.

    python benchmarks/fuse_memory.py [--all] [--scratch DIR]
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN, INNER, LAYERS, VOCAB, RANK = 2048, 6400, 25, 49152, 8
HEADS, KV_HEADS = 32, 8
KEYS = HIDDEN // HEADS * KV_HEADS
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
ADAPTED = {f"model.layers.{i}.{name}": s for i in range(LAYERS) for name, s in PROJECTIONS.items()}
NORMS = ("input_layernorm", "post_attention_layernorm")
SHAPES: dict[str, tuple[int, ...]] = {
    "model.embed_tokens": (VOCAB, HIDDEN),
    "model.norm": (HIDDEN,),
    **ADAPTED,
    **{f"model.layers.{i}.{norm}": (HIDDEN,) for i in range(LAYERS) for norm in NORMS},
}
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCAB,
    "tie_word_embeddings": True,
}
FUSE = {"fuse": "fuse --model model --adapter adapter"}
OTHERS = {
    "quantize": "quantize --model model --bits 4",
    "merge, linear": "merge --model model --model model",
    "merge, TIES": "merge --model model --model model --method ties --base model",
    "gguf, q4_k_m": "gguf --model model --format q4_k_m",
    "gguf, adapter": "gguf --model model --adapter adapter",
}


def build(folder: Path) -> None:
    """Write the bfloat16 pack, and an adapter on all seven projections."""
    import numpy as np
    from tokenizers import Tokenizer, models, pre_tokenizers

    from pymlxc import core as mx
    from pymlxc.core.tensorfile import TensorSpec, write_tensors

    pool = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02

    def draw(*shape: int) -> mx.Array:
        return mx.from_numpy(np.resize(pool, shape)).astype(mx.DTYPE_BFLOAT16)

    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(model / "tokenizer.json"))
    specs = {f"{name}.weight": TensorSpec(mx.DTYPE_BFLOAT16, s) for name, s in SHAPES.items()}
    with (model / "model.safetensors").open("wb") as stream:
        write_tensors(stream, specs, lambda name: draw(*specs[name].shape))

    pairs = {f"{key}.lora_a": draw(RANK, inputs) for key, (_, inputs) in ADAPTED.items()}
    pairs |= {f"{key}.lora_b": draw(outputs, RANK) for key, (outputs, _) in ADAPTED.items()}
    mx.save_safetensors(folder / "adapter" / "adapter.safetensors", pairs)
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps({"rank": RANK}))


def measure(folder: str, *arguments: str) -> tuple[float, float]:
    """The peak resident megabytes and the seconds of a new Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(arguments)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit / 1e6, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="also quantise, merge and export")
    parser.add_argument("--scratch", help="where to make the temporary folder")
    parser.add_argument("--build", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.build:
        build(args.build)
        return

    sizes = [math.prod(shape) for shape in SHAPES.values()]
    print(f"{sum(sizes) / 1e9:.2f}B parameters, {2 * sum(sizes) / 1e6:.0f} MB")
    print(f"{'largest tensor':16}{2 * max(sizes) / 1e6:6.0f} MB")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        # A child's peak counts its parent's memory, so this process must stay small.
        measure(scratch, os.path.abspath(__file__), "--build", ".")
        print(f"{'imports alone':16}{measure(scratch, '-c', 'import pymlxc.packs')[0]:6.0f} MB")
        for name, line in (FUSE | OTHERS if args.all else FUSE).items():
            flags = [*line.split(), "--out", "out", "--quiet"]
            peak, seconds = measure(scratch, "-m", "pymlxc", *flags)
            print(f"{name:16}{peak:6.0f} MB {seconds:6.1f} s", flush=True)
            shutil.rmtree(Path(scratch, "out"))


if __name__ == "__main__":
    main()
