"""The TRL contender: its DPO trainer on a CPU, in float32, with the reference precomputed."""

import contextlib
import sys
import tempfile
from typing import Any

import datasets
import peft
import protocol
import torch
import transformers
import trl
from protocol import Work


def dpo(work: Work, folder: str) -> None:
    stdout = sys.stdout

    class Rounds(transformers.TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            protocol.await_round()

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            with contextlib.redirect_stdout(stdout):
                protocol.report_round(work["tokens"])

    base = transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
    settings = trl.DPOConfig(
        folder,
        per_device_train_batch_size=work["batch_size"],
        learning_rate=work["lr"],
        num_train_epochs=1000,
        gradient_checkpointing=work["checkpointed"],
        precompute_ref_log_probs=True,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    with contextlib.redirect_stdout(sys.stderr):
        trainer = trl.DPOTrainer(
            peft.PeftModel.from_pretrained(base, work["adapter"], is_trainable=True),
            args=settings,
            train_dataset=datasets.Dataset.from_list(work["pairs"]),
            processing_class=transformers.AutoTokenizer.from_pretrained(work["model"]),
            callbacks=[Rounds()],
        )
    protocol.announce([])
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        dpo(protocol.read_work(), scratch)
