"""The base class of the GRT models: loading, saving and resizing."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from .configuration_grt import GRTConfig
from .embedding_grt import PhaseEmbedding
from .modules_config_grt import has_grt_modules_config, read_modules_config, write_modules_config
from .ops_kernel import kernel_status
from .shared_grt import ADAPTER_ERROR_MESSAGE, MAX_BIGRAM_VOCAB_SIZE
from .validation_grt import find_non_finite_tensor

_PUSH_OPTIONS = ("commit_message", "create_pr", "max_shard_size", "private", "token")


class GRTPreTrainedModel(PreTrainedModel):
    config_class = GRTConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["Block", "SentenceHead"]
    _keep_in_fp32_modules_strict: ClassVar = ["log_freqs", "phase_step"]

    def __init__(self, config: GRTConfig) -> None:
        super().__init__(config)
        self.modules_config: dict[str, Any] = {}  # the source checkpoint's pooling settings and prompts

    def _init_weights(self, module: nn.Module) -> None:
        if callable(reset := getattr(module, "reset", None)):
            reset(self.config)

    @classmethod
    def from_pretrained(cls, path_or_id: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Load as transformers does, but reject a checkpoint with a missing or non-finite tensor."""
        try:
            model, info = super().from_pretrained(path_or_id, *args, output_loading_info=True, **kwargs)
        except SafetensorError as error:
            raise OSError(f"The weights in {path_or_id} are truncated or damaged: {error}") from error
        # A classifier is initialized, unless the checkpoint was saved with one.
        new_prefixes = () if cls.__name__ in (model.config.architectures or ()) else ("classifier.",)
        if missing := sorted(key for key in info["missing_keys"] if not key.startswith(new_prefixes)):
            raise OSError(f"The checkpoint in {path_or_id} lacks {len(missing)} weights: {', '.join(missing[:5])}")
        model.get_input_embeddings().convert_to_radians()
        if name := find_non_finite_tensor(model):
            raise ValueError(f"{name} in {path_or_id} contains NaN or infinity")
        if path_or_id is not None:
            model.modules_config = read_modules_config(path_or_id, kwargs)
        return (model, info) if output_loading_info else model

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        *,
        push_to_hub: bool = False,
        save_modules_config: bool = True,
        **kwargs: Any,
    ) -> None:
        """Save the weights, the code, and with `save_modules_config` the files that sentence-transformers needs."""
        directory = Path(save_directory)
        if directory.is_file():
            raise NotADirectoryError(f"save_directory must be a directory, but {directory} is a file")
        save_modules_config = save_modules_config and not has_grt_modules_config(directory)
        try:
            super().save_pretrained(save_directory, is_main_process, **kwargs)
        except SafetensorError as error:  # it names no path, and has the errno only in its message
            if match := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(match[1]), os.strerror(int(match[1])), os.fspath(directory)) from error
            raise OSError(f"The weights could not be written to {directory}: {error}") from error
        if not self.should_save_on_this_rank(is_main_process):
            return
        if save_modules_config:
            write_modules_config(directory, self.config.hidden_size, self.modules_config)
        if push_to_hub:  # the base method would upload before the modules' config exists
            options = {key: kwargs[key] for key in _PUSH_OPTIONS if key in kwargs}
            self.push_to_hub(kwargs.get("repo_id", directory.name), **options)

    def add_adapter(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(ADAPTER_ERROR_MESSAGE)

    load_adapter = add_adapter

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = False
    ) -> PhaseEmbedding:
        """Truncate or extend the vocabulary. New tokens get initial values, or with `mean_resizing` the old mean."""
        embedding = self.get_input_embeddings()
        vocab_size = embedding.num_embeddings if new_num_tokens is None else new_num_tokens
        multiple = 1 if pad_to_multiple_of is None else pad_to_multiple_of
        if vocab_size < 1 or multiple < 1:
            raise ValueError(f"new_num_tokens ({vocab_size}) and pad_to_multiple_of ({multiple}) must be >= 1")
        vocab_size += -vocab_size % multiple
        if self.config.pair_rows and vocab_size > MAX_BIGRAM_VOCAB_SIZE:
            raise ValueError(f"pair_rows needs vocab_size <= {MAX_BIGRAM_VOCAB_SIZE}, got {vocab_size}")
        if self.config.exact_word_size:
            self.base_model.head.words.resize_vocabulary(vocab_size)
        embedding.convert_to_radians()
        initial = PhaseEmbedding(vocab_size, self.config.hidden_size, self.config.token_radii)
        initial.to(embedding.phase_angles).reset(self.config)
        if mean_resizing:
            phases = embedding.phase_angles.data
            initial.phase_angles.data[:] = torch.atan2(phases.sin().mean(0), phases.cos().mean(0))
            initial.log_magnitude.data[:] = embedding.log_magnitude.data.mean()
        if (radius_codes := embedding.radius_codes) is not None:
            new_codes: Any = initial.radius_codes
            if mean_resizing:
                new_codes[:] = radius_codes.float().mean(0).round()
            embedding.radius_codes = torch.cat((radius_codes[:vocab_size], new_codes[len(radius_codes) :]))
        for name, weight in self.named_parameters():
            if name.endswith(("phase_angles", "log_magnitude")):
                new_rows = getattr(initial, name.rpartition(".")[2]).data[len(weight) :]
                weight.data = torch.cat((weight.data[:vocab_size], new_rows))
                weight.grad = None
        self.config.vocab_size = vocab_size
        return embedding

    def train(self, mode: bool = True) -> Self:
        # Each `encode` calls `eval`, and reading a module's flag is several times as fast as setting it.
        return self if all(module.training is mode for module in self.modules()) else super().train(mode)

    def kernel_status(self) -> str:
        """Describe what runs this model's ops on its device, and why."""
        return kernel_status(self.device.type)
