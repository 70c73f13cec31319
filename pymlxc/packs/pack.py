"""Inspect and validate a model folder without reading its tensors."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc.common.extras import MissingExtraError
from pymlxc.common.options import apply_options, option
from pymlxc.common.records import StrPath, read_json
from pymlxc.packs import layout
from pymlxc.packs.chat_template import ChatTemplate, native_template_name, read_chat_template
from pymlxc.packs.config import load_config
from pymlxc.packs.families import FAMILIES, architecture_of
from pymlxc.packs.gguf_header import is_gguf, models_in, only_model, parts_of
from pymlxc.packs.gguf_info import read_gguf_info
from pymlxc.packs.gguf_model.file import open_gguf
from pymlxc.packs.gguf_model.vocabulary import template_files
from pymlxc.packs.pack_types import (
    ModelPack,
    ModelPackChatTemplateSource,
    ModelPackFormat,
    ModelPackIssue,
    ModelPackIssueCode as Code,
    ModelPackIssueSeverity,
)
from pymlxc.packs.schemes import stated_sizes
from pymlxc.packs.settings import Settings
from pymlxc.packs.tokenizer import MAX_TOKENIZER_BYTES, load_tokenizer

_OF_CONFIG = (Code.MISSING_CONFIG, Code.INVALID_CONFIG)
_SIZES = ("architecture", "vocab_size", "hidden_size", "num_layers", "context_length")


@dataclass
class ModelPackConfig:
    """What a pack must meet to be valid. A zero asks for nothing."""

    expected_quant_bits: int = 0
    max_context_length: int = 0
    require_chat_template: bool = True


ModelPackOption = Callable[[ModelPackConfig], None]


def with_pack_quantization(bits: int) -> ModelPackOption:
    """Require weights of this many bits."""
    return option(expected_quant_bits=bits)


def with_pack_max_context_length(n: int) -> ModelPackOption:
    """Require a context of at most `n` tokens."""
    return option(max_context_length=n)


def with_pack_require_chat_template(required: bool) -> ModelPackOption:
    """Say whether a pack without a chat template, its own or a native one, is invalid."""
    return option(require_chat_template=required)


def inspect_model_pack(model_path: StrPath, *opts: ModelPackOption, **keywords: Any) -> ModelPack:
    """Describe a model folder, a GGUF file, or the folder around another weight file.

    Only a path that does not exist raises; every other fault is listed in `issues`.
    """
    wanted = apply_options(ModelPackConfig(), opts, keywords)
    path = Path(os.path.abspath(os.path.expanduser(model_path)))
    if not os.fspath(model_path) or not path.exists():
        raise FileNotFoundError(f"there is no model at {os.fspath(model_path)!r}")
    root = path if path.is_dir() else path.parent
    pack = ModelPack(path=str(path), root=str(root))
    _inspect_config(pack, root / layout.CONFIG_FILE)
    gguf = _inspect_weights(pack, path, root)
    _inspect_tokenizer(pack, root, gguf)
    _inspect_chat_template(pack, root, gguf, wanted.require_chat_template)
    _check_requirements(pack, wanted)
    pack.ok = not pack.has_error_issue()
    model = root if pack.format == ModelPackFormat.SAFETENSORS else gguf
    pack.native_loadable = pack.ok and model is not None and _decoder_accepts(pack, model)
    pack.requires_python_conversion = not pack.native_loadable
    return pack


def validate_model_pack(model_path: StrPath, *opts: ModelPackOption, **keywords: Any) -> ModelPack:
    """As `inspect_model_pack`, but raise ValueError if any issue is an error."""
    return checked(inspect_model_pack(model_path, *opts, **keywords))


def checked(pack: ModelPack, tolerated: Collection[Code] = ()) -> ModelPack:
    """Return `pack`, or raise ValueError with its errors other than the tolerated ones."""
    errors = [
        f"{issue.message} ({issue.code.value})"
        for issue in pack.issues
        if issue.severity == ModelPackIssueSeverity.ERROR and issue.code not in tolerated
    ]
    if errors:
        raise ValueError(f"{pack.path} is not a valid model: {'; '.join(errors)}")
    return pack


def _report(
    pack: ModelPack,
    code: Code,
    message: object,
    path: StrPath = "",
    severity: ModelPackIssueSeverity = ModelPackIssueSeverity.ERROR,
) -> None:
    pack.issues.append(ModelPackIssue(severity, code, str(message), os.fspath(path) or pack.root))


def _inspect_config(pack: ModelPack, path: Path) -> None:
    if not path.exists():
        _report(pack, Code.MISSING_CONFIG, f"{path.name} is missing", path)
        return
    pack.config_path = str(path)
    try:
        raw = read_json(path)
        pack.architecture = architecture_of(raw)
        text = Settings({**raw, **Settings(raw).section("text_config").values})
        pack.vocab_size = text.integer("vocab_size", 0, minimum=0)
        pack.hidden_size = text.integer("hidden_size", 0, minimum=0)
        pack.num_layers = text.integer("num_hidden_layers", 0, minimum=0)
        pack.context_length = text.integer("max_position_embeddings", 0, minimum=0)
        pack.quant_bits, pack.quant_group = stated_sizes(text)
    except (OSError, ValueError) as error:
        _report(pack, Code.INVALID_CONFIG, error, path)


def _decoder_accepts(pack: ModelPack, model: Path) -> bool:
    """A config that loading would refuse is only a warning, since fusing and merging may work."""
    try:
        load_config(model)
    except ValueError as error:
        _report(pack, Code.INVALID_CONFIG, error, pack.config_path, ModelPackIssueSeverity.WARNING)
        return False
    return True


def _inspect_weights(pack: ModelPack, path: Path, root: Path) -> Path | None:
    """Return the GGUF file, if the weights are one model's that can be read."""
    try:
        if is_gguf(path):
            safetensors, ggufs = [], [only_model(path)]
        else:
            safetensors, ggufs = layout.weight_files(root), models_in(root)
    except (OSError, ValueError) as error:
        _report(pack, Code.MISSING_WEIGHTS, error)
        return None
    parts = (part for first in ggufs for part in parts_of(first) if part.exists())
    pack.weight_files = [str(file) for file in (*safetensors, *parts)]
    if safetensors and ggufs:
        pack.format = ModelPackFormat.MIXED
        _report(pack, Code.MIXED_WEIGHT_FORMATS, "it holds both safetensors and GGUF weights")
    elif safetensors:
        pack.format = ModelPackFormat.SAFETENSORS
    elif not ggufs:
        _report(pack, Code.MISSING_WEIGHTS, f"it holds {layout.describe_missing_weights(root)}")
    else:
        pack.format = ModelPackFormat.GGUF
        return _inspect_gguf(pack, ggufs)
    return None


def _inspect_gguf(pack: ModelPack, files: list[Path]) -> Path | None:
    if len(files) > 1:
        _report(pack, Code.MULTIPLE_GGUF, f"it holds {len(files)} GGUF files instead of one")
        return None
    try:
        info = pack.gguf = read_gguf_info(files[0])
    except (OSError, ValueError) as error:
        _report(pack, Code.INVALID_GGUF, error, files[0])
        return None
    pack.quant_bits, pack.quant_group = info.quant_bits, info.quant_group
    for name in _SIZES:
        setattr(pack, name, getattr(pack, name) or getattr(info, name))
    try:
        model = open_gguf(files[0])
    except MissingExtraError as error:
        _report(pack, Code.INVALID_GGUF, error, files[0], ModelPackIssueSeverity.WARNING)
        return None
    except (OSError, ValueError) as error:
        _report(pack, Code.INVALID_GGUF, error, files[0])
        return None
    if not model.is_bare:  # It is its own config, whatever lies beside it.
        pack.issues = [each for each in pack.issues if each.code not in _OF_CONFIG]
        with suppress(ValueError):
            config = load_config(model.path)
            for name in _SIZES:
                setattr(pack, name, getattr(config, name))
    return model.path


def _inspect_tokenizer(pack: ModelPack, root: Path, gguf: Path | None) -> None:
    path = root / layout.TOKENIZER_FILE
    if gguf and "tokenizer.ggml.tokens" in open_gguf(gguf).header.metadata:
        path = gguf
    if (root / layout.TOKENIZER_CONFIG_FILE).exists():
        pack.tokenizer_config_path = str(root / layout.TOKENIZER_CONFIG_FILE)
    if not path.exists():
        _report(pack, Code.MISSING_TOKENIZER, f"{path.name} is missing", path)
        return
    pack.tokenizer_path = str(path)
    try:
        try:
            load_tokenizer(path)
        except MissingExtraError:
            # Without the tokenizers package, being JSON is all that can be asked of the file.
            if path != gguf:
                read_json(path, MAX_TOKENIZER_BYTES)
        pack.has_tokenizer = True
    except (OSError, ValueError) as error:
        _report(pack, Code.INVALID_TOKENIZER, error, path)


def _inspect_chat_template(pack: ModelPack, root: Path, gguf: Path | None, required: bool) -> None:
    try:
        if gguf and pack.tokenizer_path == str(gguf):
            template = ChatTemplate.from_files(template_files(open_gguf(gguf)), gguf)
        else:
            template = read_chat_template(root)
    except (OSError, ValueError) as error:
        if not pack.has_issue(Code.INVALID_TOKENIZER):
            _report(pack, Code.MISSING_CHAT_TEMPLATE, error)
        return
    sources = ModelPackChatTemplateSource
    if template is not None:
        is_jinja = template.origin.name == layout.CHAT_TEMPLATE_FILE
        pack.chat_template_source = sources.JINJA if is_jinja else sources.FILE
        pack.chat_template = template.text
    elif native := native_template_name(pack.architecture):
        pack.chat_template_source, pack.chat_template = sources.NATIVE, native
    elif required:
        _report(pack, Code.MISSING_CHAT_TEMPLATE, "it has no chat template")
    pack.has_chat_template = bool(pack.chat_template)


def _check_requirements(pack: ModelPack, wanted: ModelPackConfig) -> None:
    pack.supported_architecture = pack.architecture in FAMILIES
    if not pack.architecture:
        _report(pack, Code.MISSING_ARCHITECTURE, "no architecture is named", pack.config_path)
    elif not pack.supported_architecture:
        message = f"the architecture {pack.architecture!r} is not one of {', '.join(FAMILIES)}"
        _report(pack, Code.UNSUPPORTED_ARCHITECTURE, message, pack.config_path)
    if wanted.expected_quant_bits > 0 and pack.quant_bits != wanted.expected_quant_bits:
        found = f"{pack.quant_bits}-bit" if pack.quant_bits else "not quantised"
        message = f"the weights are {found}, where {wanted.expected_quant_bits} bits are expected"
        _report(pack, Code.QUANTIZATION_MISMATCH, message)
    if 0 < wanted.max_context_length < pack.context_length:
        message = f"the context of {pack.context_length} exceeds {wanted.max_context_length} tokens"
        _report(pack, Code.CONTEXT_TOO_LARGE, message)
