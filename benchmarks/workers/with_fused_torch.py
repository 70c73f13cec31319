"""PyTorch at its fastest: Unsloth, and compiled layers under Liger's fused loss."""

from importlib import import_module
from typing import Any

import protocol
import torch
from protocol import Row, Work

PAD_TO = 8


def padded_width(rows: list[Row]) -> int:
    return -(-max(len(row["input_ids"]) - 1 for row in rows) // PAD_TO) * PAD_TO


def unsloth(work: Work) -> None:
    fast = import_module("unsloth").FastLanguageModel  # It must come before transformers.
    length = padded_width(work["rows"])
    model, _ = fast.from_pretrained(
        work["model"], max_seq_length=length, load_in_4bit=work["four_bit"]
    )
    checkpoints = {"use_gradient_checkpointing": work["checkpointed"] and "unsloth"}
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    lora = {"r": work["rank"], "lora_alpha": 2 * work["rank"], "target_modules": targets}
    model = fast.get_peft_model(model, max_seq_length=length, **lora, **checkpoints)
    fast.for_training(model, **checkpoints)
    serve(work, model, "cuda")


def compiled(work: Work) -> None:
    """A rehearsal on a CPU has no Liger or 4-bit weights, and traces without compiling."""
    import peft
    import transformers

    on_gpu = work["device"] == "gpu"
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cuda" if on_gpu else "cpu"}
    if on_gpu:  # The compiler fuses the layers itself.
        liger = import_module("liger_kernel.transformers")
        liger.apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False)
    if on_gpu and work["four_bit"]:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    base = transformers.AutoModelForCausalLM.from_pretrained(work["model"], **options)
    if work["checkpointed"]:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.PeftModel.from_pretrained(base, work["adapter"], is_trainable=True)
    for layer in base.model.layers:
        layer.compile(backend="inductor" if on_gpu else "eager")
    serve(work, model, options["device_map"])


def serve(work: Work, model: Any, device: str) -> None:
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=work["lr"], fused=True)

    def tensors(rows: list[Row]) -> tuple[Any, Any]:
        """These models shift the labels themselves, so each row loses its last target."""
        width = padded_width(rows)
        ids, mask = (
            torch.tensor([(row[key][:-1] + [0] * width)[:width] for row in rows], device=device)
            for key in ("input_ids", "loss_mask")
        )
        return ids, torch.where(mask > 0, ids, -100)

    def gradient(ids: Any, labels: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        return loss

    def run() -> int:
        for batch in batches:
            loss = gradient(*batch)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        return protocol.real_tokens(work["rows"])

    batches = list(map(tensors, protocol.batches(work)))
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    protocol.announce([gradient(*tensors(work["rows"][: work["batch_size"]])).item()])
    optimizer.zero_grad()
    protocol.serve(run, torch.cuda.max_memory_allocated if device == "cuda" else int)


if __name__ == "__main__":
    described = protocol.read_work()
    globals()[described["task"]](described)
