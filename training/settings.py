"""Training hyperparameters and each command's defaults. The CLI imports this module, so it must not import torch."""

import math
from dataclasses import dataclass, replace

OPTIMIZERS = ("adamw", "pairadam")


@dataclass(frozen=True, kw_only=True)
class Settings:
    learning_rate: float
    table_learning_rate: float  # for the tokens' phases and magnitudes
    batch_size: int  # summed over all processes
    epochs: float = 1.0
    steps: int | None = None  # overrides epochs
    optimizer: str = "adamw"
    weight_decay: float = 0.01  # for the couplings only
    warmup: float | None = 0.05  # the fraction of steps before the linear decay; None keeps the rate constant
    accumulation: int = 1  # micro-batches per step in each process
    checkpoint_steps: int | None = None  # by default a tenth of the run, and from 50 to 1,000
    seed: int = 42

    def __post_init__(self) -> None:
        positive_fields = ("learning_rate", "table_learning_rate", "batch_size", "epochs", "steps", "accumulation")
        for name in (*positive_fields, "checkpoint_steps"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name.replace('_', ' ')} must be a positive number, got {value}")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be from 0 to {2**32 - 1}, got {self.seed}")
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {OPTIMIZERS}, got {self.optimizer!r}")

    def get_checkpoint_interval(self, steps: int) -> int:
        return self.checkpoint_steps or min(max(math.ceil(steps / 10), 50), 1000)


DISTILL = Settings(learning_rate=6e-3, table_learning_rate=3e-2, batch_size=128, warmup=0.02)
ADAPT = replace(DISTILL, learning_rate=6e-4, epochs=3)  # for a student that is already trained
FINETUNE = Settings(learning_rate=7e-3, table_learning_rate=1.2e-2, batch_size=64, epochs=3, warmup=0.1)
FINETUNE_LABELLED = replace(FINETUNE, batch_size=128, epochs=8)
FINETUNE_FEW_SHOT = replace(FINETUNE, batch_size=32, epochs=16)
FEW_SHOT_CLASS_SIZE = 20  # with fewer texts per class on average, labelled data is few-shot
HEAD_LR_SCALE = 0.05  # learning-rate multiplier for the dense layers after pooling
LABELLED_HEAD_LR_SCALE = 0.3
KEEP = 0.3  # interpolation weight of the starting model in a fine-tuned model
PRETRAIN = Settings(learning_rate=5e-3, table_learning_rate=3e-2, batch_size=8)
BLOCK_SIZE = 256

# The authors' recipe. They state no schedule, so the rate is constant.
PUBLISHED_NLI = Settings(
    learning_rate=1.5e-4, table_learning_rate=1.5e-4, batch_size=32, steps=150, optimizer="pairadam", warmup=None
)
PUBLISHED_STS = replace(PUBLISHED_NLI, learning_rate=8e-5, table_learning_rate=8e-5, steps=None, epochs=2)
PUBLISHED_DATA = ("sentence-transformers/all-nli:triplet", "sentence-transformers/stsb")
PUBLISHED_TOKENIZER = "Qwen/Qwen3-0.6B"
