"""Choose a GGUF model's tokenizer files: its own, or where they will not do, those beside it."""

import json
from pathlib import Path

from pymlxc.common.records import errors_about
from pymlxc.packs.gguf_model.file import GGUFFile, open_gguf
from pymlxc.packs.gguf_model.vocabulary import template_files, token_ids, vocabulary_files
from pymlxc.packs.layout import GENERATION_CONFIG_FILE, TOKENIZER_FILE
from pymlxc.packs.tokenizer_files import TokenizerFiles, read_tokenizer_files


def gguf_tokenizer_files(path: Path) -> TokenizerFiles:
    """The tokenizer, chat template and stop tokens, as the files of a folder."""
    model = open_gguf(path)
    with errors_about(path):
        try:
            files = vocabulary_files(model) or read_tokenizer_files(path.parent)
        except ValueError as error:
            files = read_tokenizer_files(path.parent)
            if not _has_same_tokens(model, files):
                raise ValueError(
                    f"{error}; put this model's own {TOKENIZER_FILE} beside the file"
                ) from None
        stops = token_ids(model)["eos_token_id"]
        generation = {GENERATION_CONFIG_FILE: json.dumps({"eos_token_id": stops})} if stops else {}
        return {**files, **template_files(model), **generation}


def _has_same_tokens(model: GGUFFile, files: TokenizerFiles) -> bool:
    """A folder of downloads may hold another model's tokenizer."""
    try:
        tokens = model.header.metadata["tokenizer.ggml.tokens"]
        vocab = json.loads(files[TOKENIZER_FILE])["model"]["vocab"]
        return all(tokens[index] == token for token, index in vocab.items())
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
