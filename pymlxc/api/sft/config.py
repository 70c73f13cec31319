"""The settings of supervised fine-tuning, and go-mlx's batch builders for them."""

import warnings
from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import TYPE_CHECKING

from pymlxc.api.batches import SFTBatch, ordered_batches
from pymlxc.api.config import RunConfig, lora_shortcuts
from pymlxc.common.checks import Kind, list_of
from pymlxc.common.records import SKIP, StrPath
from pymlxc.common.settings import Setting
from pymlxc.nn.loss import TokenLoss
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.settings import DatasetBatchConfig, LossScope
from pymlxc.train.loop.settings import expand_home

if TYPE_CHECKING:
    _Batching = DatasetBatchConfig
else:  # the same fields, for keywords only
    _Batching = make_dataclass(
        "_Batching",
        [
            (f.name, f.type, field(default=f.default, metadata=f.metadata))
            for f in fields(DatasetBatchConfig)
        ],
        namespace={"__module__": __name__},
        kw_only=True,
    )


@lora_shortcuts
@dataclass(kw_only=True)
class SFTConfig(RunConfig, _Batching, LossScope):
    """The settings of a run and of its batches, and what happens to the adapter at the end.

    Every field is a keyword, and docs/runs.md lists them all. Most runs set only these.

    Args:
        lora: A `LoRAConfig`, the shape of the new adapter.
        learning_rate: AdamW's peak rate. The default, 1e-5, is go-mlx's and is low for LoRA.
        batch_size: Rows in one forward pass; 1 by default.
        gradient_accumulation_steps: Batches whose gradients make one optimiser step.
        epochs: Passes over the data. `max_steps` sets the length in steps instead.
        max_seq_len: How many of a row's first tokens to keep; 0 allows the model's context.
        save_path: Where to save the finished adapter.
        checkpoint_dir: A folder for the adapter, the log and the checkpoints that `resume` needs.

    Example:
        >>> config = mlx.SFTConfig(lora=mlx.LoRAConfig(rank=16), learning_rate=2e-4, batch_size=4)
        >>> config.lora.rank, config.epochs
        (16, 1)
    """

    save_path: StrPath = Setting("").means(
        "a folder or a `.safetensors` file for the finished adapter"
    )
    merge: bool = Setting(False).means(
        "after saving, add the adapter into the model's weights in memory"
    )
    eval_prompts: list[str] = Setting(
        [], list_of("texts", lambda prompt: isinstance(prompt, str) and bool(prompt))
    ).means("texts to continue every `eval_every` steps, with no chat template")
    eval_max_tokens: int = Setting(96, zero_is_default=True).means(
        "the length of those continuations"
    )
    eval_temperature: float = Setting(0.0).means("their temperature; 0 is greedy")
    valid_data: Data | None = field(default=None, metadata=SKIP)  # go-mlx's form of `valid=`
    valid_samples: int = Setting(0).means(
        "validate on only the first so many samples; 0 is all of `valid=`, or 32 of `valid_data`"
    )
    val_every: int = Setting(0).means("steps between validations, if not `eval_every`")
    loss: TokenLoss | None = Setting(None, Kind("a function", object, callable), tags=SKIP).means(
        "a function of your own in place of the cross-entropy"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.save_path = expand_home(self.save_path)

    def batching(self) -> DatasetBatchConfig:
        """The batching fields on their own."""
        return DatasetBatchConfig(
            *(getattr(self, each.name) for each in fields(DatasetBatchConfig))
        )


def warn_of_idle_sampling(cfg: SFTConfig) -> None:
    """Warn of the settings for continuing `eval_prompts`, if there are none."""
    for name in () if cfg.eval_prompts else ("eval_max_tokens", "eval_temperature"):
        if getattr(cfg, name) not in (0, getattr(SFTConfig, name)):
            warnings.warn(f"{name} has no effect without eval_prompts", stacklevel=1)


def sft_effective_batch_size(cfg: SFTConfig) -> int:
    """The sequences in one optimiser step."""
    return max(cfg.batch_size, 1) * max(cfg.gradient_accumulation_steps, 1)


def build_sft_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: SFTConfig | None = None
) -> list[SFTBatch]:
    """Batches of `batch_size` rows in the dataset's order, never packed."""
    cfg = cfg or SFTConfig()
    batching = replace(cfg.batching(), sequence_packing=False)
    return ordered_batches(tokenizer, dataset, batching, cfg.train_on)


def build_sft_training_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: SFTConfig | None = None
) -> list[SFTBatch]:
    """One batch for each optimiser step, in the dataset's order, packed if the config says so."""
    cfg = cfg or SFTConfig()
    batching = replace(cfg.batching(), batch_size=sft_effective_batch_size(cfg))
    return ordered_batches(tokenizer, dataset, batching, cfg.train_on)
