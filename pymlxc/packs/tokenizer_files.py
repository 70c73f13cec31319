"""The tokenizer files that an adapter carries: its chat format, and perhaps a grown vocabulary.

They have transformers' names, as in the adapter folders that PEFT's trainers write, and they take
the place of the model's own wherever the adapter is used.
"""

import json
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

from pymlxc.common.atomic import write_json
from pymlxc.common.records import read_json, read_text
from pymlxc.packs.chat_template import (
    EXTRA_TEMPLATES,
    FIXED_HEAD,
    LEGACY_TEMPLATE_FILE,
    read_chat_template,
)
from pymlxc.packs.layout import (
    CHAT_TEMPLATE_FILE,
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    listed,
    stays_inside,
)

#: Each file's text, by its path within the folder.
TokenizerFiles = Mapping[str, str]

MAX_TOKENIZER_BYTES = 256 << 20
SETTINGS_FILES = ("special_tokens_map.json", TOKENIZER_CONFIG_FILE)  # the later one wins
_TEMPLATE_FILES = (CHAT_TEMPLATE_FILE, EXTRA_TEMPLATES, LEGACY_TEMPLATE_FILE)
_ALL_FILES = (TOKENIZER_FILE, *SETTINGS_FILES, *_TEMPLATE_FILES)


def read_carried(folder: Path) -> TokenizerFiles:
    """What an adapter's folder carries. In a model's folder, such files are the model's."""
    return {} if (folder / CONFIG_FILE).exists() else read_tokenizer_files(folder)


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    """The tokenizer and chat templates that a folder holds."""
    for path in [*(folder / name for name in _ALL_FILES), *folder.glob(f"{EXTRA_TEMPLATES}/*")]:
        # Its text would be copied into folders that are made to be shared.
        if path.exists() and not stays_inside(folder, path) and path.resolve().name != path.name:
            raise ValueError(f"{path} is a link out of its folder")
    template = read_chat_template(folder)
    files = template.files() if template else {}
    if (folder / TOKENIZER_FILE).exists():
        files[TOKENIZER_FILE] = read_text(folder / TOKENIZER_FILE, MAX_TOKENIZER_BYTES)
    for name in SETTINGS_FILES:
        if (folder / name).exists():
            settings = read_json(folder / name)
            settings.pop("chat_template", None)
            files[name] = json.dumps(settings, indent=2)
    return files


def carriable(folder: Path, files: TokenizerFiles) -> tuple[TokenizerFiles, tuple[str, ...]]:
    """What an adapter that is saved in `folder` writes there, and the names that it outdates."""
    if not (folder / CONFIG_FILE).exists():
        return files, _outdated(folder, files)
    if files:
        warnings.warn(
            f"{folder} holds a model, so the adapter's chat template and tokenizer are not saved "
            "there; give the adapter a folder of its own",
            stacklevel=4,
        )
    return {}, ()


def _outdated(folder: Path, files: TokenizerFiles) -> tuple[str, ...]:
    """Only a template that we wrote is removed. The other files may be the user's only copy."""
    template = folder / CHAT_TEMPLATE_FILE
    is_ours = template.is_file() and template.read_bytes().startswith(FIXED_HEAD.encode())
    outdated = (CHAT_TEMPLATE_FILE,) if is_ours else ()
    replaced = {*outdated, *(Path(name).parts[0] for name in files)}
    if left := [name for name in _ALL_FILES if name not in replaced and (folder / name).exists()]:
        warnings.warn(
            f"{folder} already holds {listed(left)}, which will be used with this adapter although "
            "it was trained without; remove them unless that is meant",
            stacklevel=5,
        )
    return outdated


def write_carried(staging: Path, files: TokenizerFiles) -> None:
    """Write the files into a new folder, over any that were copied there from a model."""
    has_template = CHAT_TEMPLATE_FILE in files
    if has_template:
        shutil.rmtree(staging / EXTRA_TEMPLATES, ignore_errors=True)
        (staging / LEGACY_TEMPLATE_FILE).unlink(missing_ok=True)
    for name, text in files.items():
        if name not in SETTINGS_FILES:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text, encoding="utf-8")
    for name in SETTINGS_FILES:
        own = read_json(staging / name) if (staging / name).exists() else {}
        settings = own | json.loads(files.get(name, "{}"))
        if has_template:
            settings.pop("chat_template", None)
        if settings != own:
            write_json(staging / name, settings)


def carried_by_all(carried: Iterable[TokenizerFiles]) -> TokenizerFiles:
    """The files for a merge of adapters: those of the first that carries any."""
    first, *others = [files for files in carried if files] or [{}]
    if any(files != first for files in others):
        warnings.warn(
            "the adapters carry different chat templates or tokenizers; the first one's are kept",
            stacklevel=4,
        )
    return first
