"""Only the matrix products of a Llama's training step, in NumPy's OpenBLAS."""

import json
from pathlib import Path

import numpy as np
import protocol


def main(work: protocol.Work) -> None:
    config = json.loads(Path(work["model"], "config.json").read_bytes())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = [(hidden, hidden), (keys, hidden), (inner, hidden)] * 2 + [(hidden, inner)]
    shapes = layer * config["num_hidden_layers"] + [(config["vocab_size"], hidden)]
    tokens = protocol.real_tokens(work["rows"][: work["batch_size"]])
    weights = [np.full(shape, 1 / shape[1], np.float32) for shape in shapes]
    inputs, outputs = (
        {shape[side]: np.ones((tokens, shape[side]), np.float32) for shape in set(shapes)}
        for side in (1, 0)
    )
    gradients = {width: np.empty_like(x) for width, x in inputs.items()}

    def run() -> int:
        for weight in weights:
            y = np.matmul(inputs[weight.shape[1]], weight.T, out=outputs[weight.shape[0]])
            np.matmul(y, weight, out=gradients[weight.shape[1]])
        return tokens

    protocol.announce([])
    protocol.serve(run)


if __name__ == "__main__":
    main(protocol.read_work())
