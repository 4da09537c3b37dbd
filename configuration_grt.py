"""The configuration of a Geometric Rotation Transformer."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from .shared_grt import LEGACY_CONFIG_KEYS, Architecture, resolve_config


class GRTConfig(PreTrainedConfig, Architecture):
    """The keys of `Architecture`, and those of initialization, training and generation. See docs/model.md."""

    model_type = "grt"
    keys_to_ignore_at_inference: ClassVar = ["cache"]  # `Trainer` concatenates it with a list

    attention_dropout: float = 0.0
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = 151643
    bos_token_id: int | None = 151643
    eos_token_id: int | None = 151643
    angle_init_scale: float = 0.1
    phase_init_scale: float = 0.1
    coupling_init_scale: float = 0.01
    coupling_init_mode: str = "diagonal"
    log_magnitude_init: float = 0.0
    output_scale_init: float = 30.0

    def __post_init__(self, **kwargs: Any) -> None:
        resolved = resolve_config(vars(self) | kwargs)
        for legacy_key, key in LEGACY_CONFIG_KEYS.items():
            kwargs.pop(legacy_key, None)
            setattr(self, key, resolved[key])
        super().__post_init__(**kwargs)
        self.auto_map = {
            "AutoConfig": "configuration_grt.GRTConfig",
            "AutoModel": "modeling_grt.GRTModel",
            "AutoModelForCausalLM": "modeling_grt.GRTForCausalLM",
            "AutoModelForSequenceClassification": "modeling_grt.GRTForSequenceClassification",
        }
        self.check_values()
        for key in ("pad_token_id", "bos_token_id", "eos_token_id"):  # clear default ids outside a smaller vocabulary
            if getattr(self, key) == getattr(type(self), key) >= self.vocab_size:
                setattr(self, key, None)

    def check_values(self) -> None:
        """Raise `ValueError` if the config describes no valid GRT."""
        resolve_config(vars(self))
        if self.coupling_init_mode not in ("diagonal", "random"):
            raise ValueError(f"coupling_init_mode must be 'diagonal' or 'random', got {self.coupling_init_mode!r}")
        if not 0 <= self.attention_dropout < 1:
            raise ValueError(f"attention_dropout must be in [0, 1), got {self.attention_dropout!r}")


GRTConfig.register_for_auto_class()  # `save_pretrained` then copies the code into the checkpoint
