"""The llama.cpp contender: its C API, with a thread for each CPU, as llama-cpp-python binds it."""

import os
from typing import Any

import llama_cpp as llama
import numpy as np
import protocol
from protocol import Work


def continuing(work: Work) -> None:
    prompt, rows = work["prompt"], work["rows"]
    llama.set_verbose(False)
    llama.llama_backend_init()
    defaults = llama.llama_model_default_params()
    model = llama.llama_model_load_from_file(os.fsencode(work["model"]), defaults)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = 256 * rows, rows
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED  # The faster setting.
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(rows * len(prompt), 0, 1)

    def following(tokens: list[list[int]], start: int) -> Any:
        """Read each row's tokens from position `start` on, and give its likeliest next one."""
        batch.n_tokens = 0
        for row, ids in enumerate(tokens):
            for place, token in enumerate(ids):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at] = token, start + place
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                batch.logits[at] = place == len(ids) - 1
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (rows, vocabulary))
        return logits.argmax(1, keepdims=True).tolist()

    first = following([prompt] * rows, 0)

    def generate() -> int:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), -1, len(prompt), -1)
        tokens = first
        for step in range(work["tokens"]):
            tokens = following(tokens, len(prompt) + step)
        return int(rows * work["tokens"])

    protocol.announce(first[0])
    protocol.serve(generate)


if __name__ == "__main__":
    continuing(protocol.read_work())
