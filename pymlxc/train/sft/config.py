"""The settings of supervised fine-tuning, and go-mlx's batch builders for them."""

from dataclasses import dataclass, field, replace

from pymlxc.common.checks import check_count
from pymlxc.common.records import StrPath
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.batches import DatasetBatchConfig, SFTBatch, build_dataset_batches
from pymlxc.train.data.dataset import Data
from pymlxc.train.loop.settings import RunSettings, expand_home

DEFAULT_EVAL_TOKENS = 96


@dataclass(kw_only=True)
class SFTConfig(RunSettings):
    """`RunSettings`, with how rows are batched and what happens to the adapter at the end.

    The batching fields are those of `DatasetBatchConfig`. Every `eval_every` steps, each of
    `eval_prompts` is continued greedily. The finished adapter is also written to `save_path`,
    and with `merge` it is then added into the model's weights.
    """

    batch_size: int = 1
    max_seq_len: int = 0
    sequence_packing: bool = False
    eval_prompts: list[str] = field(default_factory=list)
    eval_max_tokens: int = DEFAULT_EVAL_TOKENS
    save_path: StrPath = ""
    merge: bool = False
    no_eos: bool = False
    group_by_length: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.save_path = expand_home(self.save_path)

    def batching(self) -> DatasetBatchConfig:
        """The batching fields on their own."""
        return DatasetBatchConfig(
            self.batch_size,
            self.max_seq_len,
            self.sequence_packing,
            self.no_eos,
            self.group_by_length,
        )

    def check(self) -> None:
        """Raise if a setting is out of range."""
        super().check()
        for name in ("batch_size", "max_seq_len", "eval_max_tokens"):
            check_count(name, getattr(self, name))
        prompts = self.eval_prompts
        if isinstance(prompts, str) or not all(isinstance(p, str) and p for p in prompts):
            raise TypeError(f"eval_prompts must be a list of texts, got {prompts!r:.60}")


def sft_effective_batch_size(cfg: SFTConfig) -> int:
    """The sequences in one optimiser step."""
    return max(cfg.batch_size, 1) * max(cfg.gradient_accumulation_steps, 1)


def build_sft_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: SFTConfig | None = None
) -> list[SFTBatch]:
    """Batches of `batch_size` rows in the dataset's order, never packed."""
    batching = replace((cfg or SFTConfig()).batching(), sequence_packing=False)
    return build_dataset_batches(tokenizer, dataset, batching)


def build_sft_training_batches(
    tokenizer: Tokenizer | None, dataset: Data, cfg: SFTConfig | None = None
) -> list[SFTBatch]:
    """One batch for each optimiser step, in the dataset's order, packed if the config says so."""
    cfg = cfg or SFTConfig()
    batching = replace(cfg.batching(), batch_size=sft_effective_batch_size(cfg))
    return build_dataset_batches(tokenizer, dataset, batching)
