"""The PyTorch contender: transformers and PEFT, in bfloat16 on a GPU or when asked."""

import sys
from typing import Any

import peft
import protocol
import torch
import transformers
from protocol import Row, Work


def load(work: Work) -> Any:
    is_narrow = work["device"] == "gpu" or work.get("precision") == "bfloat16"
    dtype = torch.bfloat16 if is_narrow else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype)


def train(work: Work) -> None:
    device = "cuda" if work["device"] == "gpu" else "cpu"
    model = load(work)
    if work["adapter"]:
        model = peft.PeftModel.from_pretrained(model, work["adapter"], is_trainable=True)
    model.to(device).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=work["lr"], fused=True)

    def loss_of(rows: list[Row]) -> Any:
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True).to(
                device
            )
            for key in ("input_ids", "loss_mask")
        )
        # Right padding needs no attention mask, and without one attention takes its fast path.
        with torch.autocast(device, torch.bfloat16, enabled=work["mixed"]):
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits
        labels = torch.where(mask > 0, ids, -100)[:, 1:]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def run() -> int:
        for rows in protocol.batches(work):
            loss = loss_of(rows)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        return protocol.real_tokens(work["rows"])

    with torch.no_grad():
        protocol.announce([loss_of(work["rows"][: work["batch_size"]]).item()])
    protocol.serve(run, torch.cuda.max_memory_allocated if device == "cuda" else int)


def decode(work: Work) -> None:
    model, prompt = load(work), torch.tensor([work["prompt"]])

    def generate() -> list[float]:
        output = model.generate(prompt, do_sample=False, max_new_tokens=work["tokens"])
        return list(output[0, prompt.shape[1] :].tolist())

    protocol.announce(generate())
    protocol.serve(lambda: len(generate()))


if __name__ == "__main__":
    described = protocol.read_work()
    if not described.get("fla"):  # transformers uses it whenever it can be imported.
        sys.modules["fla"] = None  # type: ignore[assignment]
    globals()[described["task"]](described)
