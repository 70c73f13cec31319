"""Which files make up a model folder, and what its tensors are called."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from pymlxc.common.atomic import is_vacant
from pymlxc.common.records import read_json

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
WEIGHT_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FUSE_PROVENANCE_FILE = "adapter_provenance.json"
# In config.json and in a GGUF file, the adapters that the weights hold; see lineage.py.
FUSED_ADAPTERS_KEY = "pymlxc_fused_adapters"
ADAPTER_CONFIG_FILE = "adapter_config.json"
RUN_FILE = "pymlxc_run.json"
ADAPTER_WEIGHT_FILES = {
    "go-mlx": "adapter.safetensors",
    "mlx-lm": "adapters.safetensors",
    "peft": "adapter_model.safetensors",
    "pymlxc": "adapter.safetensors",
}
TABLE, HEAD = TABLES = "model.embed_tokens", "lm_head"
LAYER_KEY = re.compile(r"model\.layers\.(?P<index>\d+)\.(?P<path>.+)")

# transformers and mlx-lm nest the language model of a multimodal checkpoint differently.
_NESTED_BODY = re.compile(r"(model\.)?language_model\.(model\.)?(?!lm_head\b)")
_NESTED_HEAD = re.compile(r"(model\.)?language_model\.(?=lm_head\b)")
_BARE_BODY = re.compile(r"(layers\.\d+|embed_tokens|norm)(\.|$)")
_OTHER_MODALITY = re.compile(
    r"(model\.)?(visual|vision_tower|vision_model|vision_embedder|audio_tower"
    r"|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)


def canonical_name(stored: str) -> str:
    """A tensor's or layer's name as a text-only model has it: `model.layers.0...`, `lm_head...`."""
    if nested := _NESTED_BODY.match(stored):
        return "model." + stored[nested.end() :]
    if nested := _NESTED_HEAD.match(stored):
        return stored[nested.end() :]
    return "model." + stored if _BARE_BODY.match(stored) else stored


def layer_paths(layers: Iterable[str]) -> list[str]:
    """The distinct names without a block's prefix, such as `self_attn.q_proj`, in order."""
    return sorted({key["path"] if (key := LAYER_KEY.fullmatch(name)) else name for name in layers})


def is_other_modality(stored: str) -> bool:
    """Whether a tensor belongs to a part that the next token never passes through.

    These are vision and audio towers, and `mtp`, which drafts the tokens after the next.
    """
    return _OTHER_MODALITY.match(stored) is not None


def is_rotary_table(stored: str) -> bool:
    """Whether a tensor holds frequencies that old versions of transformers saved needlessly."""
    return ".rotary_emb." in stored


def files_ending(folder: Path, suffix: str) -> list[Path]:
    """The files of `folder` with that suffix in any case, by name, without hidden ones.

    macOS leaves a hidden `._name` beside each file that it copies to another file system.
    """
    named = (path for path in folder.iterdir() if path.name.lower().endswith(suffix))
    shown = (path for path in named if not (path.name.startswith(".") or is_vacant(path)))
    return sorted(path for path in shown if not path.is_dir())


def weight_files(root: Path) -> list[Path]:
    """A model's safetensors files: those that its index names, or else all that are there."""
    if not (root / INDEX_FILE).exists():
        found = files_ending(root, ".safetensors")
        found = [path for path in found if path.name not in ADAPTER_WEIGHT_FILES.values()]
        # Mistral's repositories hold the weights a second time, under its own tensor names.
        return [path for path in found if not path.name.startswith("consolidated")] or found
    names = sorted(set(read_index(root).values()))
    paths = [confined(root, name) for name in names]
    # Converters leave the old index behind when they write one file; transformers ignores it too.
    if WEIGHT_FILE not in names and (root / WEIGHT_FILE).exists():
        return [root / WEIGHT_FILE]
    if missing := [name for name, path in zip(names, paths, strict=True) if not path.is_file()]:
        raise FileNotFoundError(f"{root / INDEX_FILE} names missing files: {listed(missing)}")
    return paths


def describe_missing_weights(root: Path) -> str:
    """Say what a folder without a model's safetensors files holds instead, and what to do."""
    message = "no model weights in safetensors files"
    if files_ending(root, ".safetensors"):
        return f"{message}, only an adapter; give the base model, and this folder as its adapter"
    if files_ending(root, ".bin"):
        return f"{message}, only PyTorch pickles; save it again with transformers"
    return message


def read_index(root: Path) -> dict[str, str]:
    """The shard index: each tensor's file name."""
    names = read_json(root / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{root / INDEX_FILE} needs a weight_map from tensor names to file names")
    return names


def confined(root: Path, name: str) -> Path:
    """Return `root / name` for a name read from a model's own files, which must stay in `root`."""
    relative = PurePosixPath(name)
    well_formed = "\0" not in name and not relative.is_absolute() and ".." not in relative.parts
    if not well_formed or not stays_inside(root, root / name):
        raise ValueError(f"the file name {name!r} leads out of the model's folder {root}")
    return root / name


def stays_inside(root: Path, path: Path) -> bool:
    """Whether `path`, its links followed, is in `root` or is a Hugging Face cache's own link."""
    real_root = Path(os.path.realpath(root))
    if Path(os.path.realpath(path)).is_relative_to(real_root):
        return True
    if not path.is_symlink():
        return False
    link_folder = Path(os.path.realpath((path.parent / path.readlink()).parent))
    return any(
        link_folder == Path(os.path.realpath(folder.parent)) / "blobs"
        for folder in real_root.parents
        if folder.name == "snapshots"
    )


def listed(names: list[str], limit: int = 6) -> str:
    """Names for a message, cut short when there are many."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
