"""Pin the installed pymlxc in a new folder: `PYTHONPATH=tests python -m released.write`."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pymlxc as mlx
from released import programs, surface
from support.tiny import make_model

WORDS = [
    "the cat",
    "a user",
    "water",
    "stones",
    "an orbit",
    "this hour",
    "bees",
    "rain",
    "our barn",
]


def write_inputs():
    make_model("model", hidden_size=32, intermediate_size=32, tie_word_embeddings=True)
    pairs = [{"prompt": f"{word} is", "completion": f" near {word}."} for word in WORDS[:4]]
    chats = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": reply}]}
        for word, reply in zip(WORDS[4:7], WORDS[6:], strict=True)
    ]
    files = {
        "train.jsonl": [*pairs, *chats, {"text": "rain on the stones"}],
        # Unlike the training rows, so that the best step comes early and must be restored.
        "valid.jsonl": [{"text": "||||||"}, {"text": "XYXYXY"}],
        "prompts.jsonl": [{"prompt": word} for word in WORDS[:3]],
    }
    for name, rows in files.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_user_files():
    model = mlx.load_model("model")
    session = model.new_session()
    session.prefill(programs.PROMPT)
    for encoding in ("float32", "q8"):
        session.save_kv(f"{encoding}.kv", kv_encoding=encoding)
    lora = mlx.LoRAConfig(rank=2)
    model.train_sft("train.jsonl", lora=lora, learning_rate=3e-2, save_path="adapter")
    programs.regression().publish("published", **programs.JOB_ARGUMENTS)
    for name, program in programs.RESUMABLE.items():
        program(events={"batchEnd": programs.pause}, checkpoint_dir=f"runs/{name}")


def write_records():
    """The JSON files that describe an output, without the weights."""
    os.mkdir("records")
    report = mlx.run_model_eval(mlx.load_model("model", adapter_path="adapter"), "valid.jsonl")
    report.save("records/evaluation.json")
    mlx.fuse_lora_into_model_pack(model_path="model", adapter_path="adapter", output_path="fused")
    sources = [mlx.ModelMergeSource(path) for path in ("model", "fused")]
    mlx.merge_model_packs(sources=sources, output_path="merged")
    mlx.quantize_model_pack(model_path="model", output_path="quantized", group_size=32)
    for folder in ("fused", "merged", "quantized"):
        for file in Path(folder).glob("*_provenance.json"):
            shutil.copy(file, "records")
        shutil.rmtree(folder)


def write_results():
    results = {
        f"{name}/{key}": np.asarray(values, np.float32 if key == "weights" else np.float64)
        for name, program in programs.PROGRAMS.items()
        for key, values in program().items()
    }
    save_file(results, "results.safetensors")
    Path("surface.txt").write_text(surface.to_text(programs.whole_surface()), encoding="utf-8")


def main():
    target = Path(__file__).resolve().parent / mlx.__version__
    if target.exists():
        raise SystemExit(f"{target} exists, and a release is pinned only once")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs()
        write_user_files()
        write_records()
        # Some records hold absolute paths, which would mean nothing on another machine.
        for file in Path().rglob("*.json"):
            file.write_bytes(file.read_bytes().replace(os.fsencode(os.getcwd() + os.sep), b""))
        write_results()
        shutil.copytree(scratch, target, copy_function=shutil.copyfile)


if __name__ == "__main__":
    main()
