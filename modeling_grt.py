"""The Geometric Rotation Transformer (MatterWave AI), as transformers models."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, SequenceClassifierOutput
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .configuration_grt import GRTConfig
from .embedding_grt import CosineHead, PhaseEmbedding, PositionFrequencies
from .extensions_grt import (
    BigramPhaseOffsets,
    InputDtypeLinear,
    PositionBucketPhaseOffsets,
    RepeatPhaseOffsets,
    SentenceHead,
    pool_states,
)
from .formulas import compute_position_angles, rotate_pairs, upcast
from .layers_grt import Block, PearlNorm
from .native_grt import NativeEncoder, get_native_encoder
from .ops_kernel import dispatch_op
from .ops_torch import TokenLayout, polar_embedding
from .pretrained_grt import GRTPreTrainedModel
from .validation_grt import check_finite_output, check_range

# Published checkpoints also hold index tables that restate the strides, and two tensors that no layer reads.
_UNUSED_TENSOR_PATTERNS = [r"\._\w*perms\w*$", r"\.decay_raw$", r"^(model\.)?output_scale$"]

# transformers still accepts the cache under this name. If `**kwargs` absorbed it, the result would be wrong.
_accept_past_key_values = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


@dataclass
class GRTOutput(BaseModelOutputWithPast):
    """For a model with a sentence head, `pooler_output` holds each text's unit vector."""

    pooler_output: Tensor | None = None


class GRTModel(GRTPreTrainedModel):
    """The encoder. Hidden states are zero where the attention mask is zero."""

    _input_embed_layer = "embedding"
    _keys_to_ignore_on_load_unexpected: ClassVar = [*_UNUSED_TENSOR_PATTERNS, r"^(lm_head|classifier)\."]

    def __init__(self, config: GRTConfig) -> None:
        super().__init__(config)
        config.check_values()  # keyword arguments of `from_pretrained` modify a config after its construction
        self.embedding = PhaseEmbedding(config.vocab_size, config.hidden_size, config.token_radii)
        self.pair_turns = BigramPhaseOffsets(config) if config.pair_rows else None
        self.repeat_turns = RepeatPhaseOffsets(config.repeat_rows, config) if config.repeat_rows else None
        self.place_turns = PositionBucketPhaseOffsets(config.place_rows, config) if config.place_rows else None
        self.pos_encoding = PositionFrequencies(config)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.final_norm = PearlNorm(config)
        self.head = SentenceHead(config) if config.head_width else None
        self.post_init()

    def compute_offset_indices(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Return each token's row index [B, L] in each phase offset table, by name. An unknown bigram gets -1."""
        tables = {name: getattr(self, name) for name in ("pair_turns", "repeat_turns", "place_turns")}
        return {
            name: table.compute_indices(ids.long(), mask.bool()) for name, table in tables.items() if table is not None
        }

    def _compute_phase_offsets(self, ids: Tensor, layout: TokenLayout) -> Tensor:
        indices = self.compute_offset_indices(ids, layout.mask)
        first, *rest = (getattr(self, name)(layout.pack(rows)) for name, rows in indices.items())
        return sum(rest, first)

    def compute_block_input(
        self, ids: Any, embeds: Tensor | None, position_ids: Tensor | None, layout: TokenLayout
    ) -> Tensor:
        """Return the first block's input, [N, D]."""
        positions = layout.compute_positions() if position_ids is None else position_ids.long().expand_as(layout.mask)
        positions = layout.pack(positions)
        log_freqs = self.pos_encoding(self.final_norm.scale)
        max_positions = self.config.max_position_embeddings
        if not layout.is_static and (position_ids is not None or layout.key_mask.shape[1] > max_positions):
            check_range(positions, max_positions, "Position", "max_position_embeddings")
        if ids is not None:
            tokens = layout.pack(ids).long()  # tokenizers return a floating-point dtype for a batch of empty texts
            if not layout.is_static:
                check_range(tokens, self.embedding.num_embeddings, "Token id", "vocab_size")
        offsets = self._compute_phase_offsets(ids, layout) if self.config.has_phase_offsets else None
        if embeds is not None:
            angles = compute_position_angles(log_freqs, positions)
            return rotate_pairs(layout.pack(embeds), angles if offsets is None else angles + offsets)
        phases, log_magnitudes = self.embedding.look_up(tokens)
        if offsets is None:
            x = dispatch_op(polar_embedding, phases, log_magnitudes, log_freqs, positions)
        else:
            x = dispatch_op(polar_embedding, phases + offsets, upcast(log_magnitudes), log_freqs, positions)
        return self.embedding.apply_radii(x, tokens).to(phases.dtype)

    def _validate_inputs(self, ids: Tensor | None, embeds: Tensor | None) -> torch.Size:
        """Check that the model accepts this combination of ids and embeddings, and return [B, L]."""
        needs_ids = self.config.has_phase_offsets or self.head is not None
        if needs_ids and ids is None:
            raise ValueError("The phase offsets and the head read ids: pass input_ids, with or without inputs_embeds")
        if not needs_ids and (ids is None) == (embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds")
        shapes = [tensor.shape for tensor in (ids, embeds) if tensor is not None]
        if len(shapes[0]) != (3 if ids is None else 2) or (
            embeds is not None and embeds.shape != (*shapes[0][:2], self.config.hidden_size)
        ):
            actual = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"Expected input_ids [batch, length] or inputs_embeds [batch, length, D], got {actual}")
        return shapes[0][:2]

    def get_native_encoder(self) -> NativeEncoder | None:
        """Return the kernel's whole encoder, or None if the layers must run in the current state and grad mode."""
        return get_native_encoder(self, GRTModel)

    @_accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_pooled: bool = True,
        **kwargs: Any,
    ) -> GRTOutput:
        config = self.config
        batch_size, length = self._validate_inputs(input_ids, inputs_embeds)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        if use_cache and cache is None:
            cache = DynamicCache(config=config)
        if cache is not None and self.training and self.is_activation_checkpointing:
            cache = None  # checkpointing runs each block twice, which would append its keys twice
        if cache is not None and not config.is_causal:
            raise ValueError("A key-value cache needs a causal model, and this one has is_causal=False")

        inputs: Any = inputs_embeds if input_ids is None else input_ids
        shape = (batch_size, length if cache is None else length + cache.get_seq_length())
        mask = inputs.new_ones(shape, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if mask.shape != shape:
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, but the input needs {list(shape)}")
        is_pooled = self.head is not None and output_pooled and shape[1] == length
        needs_layers = output_attentions or output_hidden_states or cache is not None
        if input_ids is not None and inputs_embeds is None and position_ids is None and not needs_layers:
            options = {"pooling": "circular" if is_pooled else None, "output_states": True, "precision": "float32"}
            if (encoder := self.get_native_encoder()) and (outputs := encoder.try_encode(input_ids, mask, **options)):
                return GRTOutput(last_hidden_state=outputs[1], pooler_output=outputs[0])

        layout = TokenLayout(mask, length, config.is_causal)
        x = self.compute_block_input(input_ids, inputs_embeds, position_ids, layout)
        hidden_states = []
        attentions = []
        for block in self.blocks:
            if output_hidden_states:
                hidden_states.append(layout.unpack(x))
            x, attention_weights = block(x, layout, cache, output_attentions)
            attentions.append(attention_weights)
        states = layout.unpack(self.final_norm(x))
        vectors = pool_states(states, mask, input_ids, self.head) if is_pooled else None
        check_finite_output(states if vectors is None else vectors, self)
        return GRTOutput(
            last_hidden_state=states,
            cache=cache,
            hidden_states=(*hidden_states, states) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
            pooler_output=vectors,
        )


class GRTForCausalLM(GRTPreTrainedModel, GenerationMixin):
    """The language model: a causal encoder, and a cosine head that shares its phases."""

    _tied_weights_keys: ClassVar = {"lm_head.phase_angles": "model.embedding.phase_angles"}
    _keys_to_ignore_on_load_unexpected: ClassVar = _UNUSED_TENSOR_PATTERNS

    def __init__(self, config: GRTConfig) -> None:
        super().__init__(config)
        if not config.is_causal:
            raise ValueError("GRTForCausalLM needs is_causal=True: the model would attend to the tokens it predicts")
        self.model = GRTModel(config)
        self.lm_head = CosineHead(config)
        self.post_init()

    @_accept_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        if use_cache is None:
            use_cache = self.config.use_cache and labels is None
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        outputs = self.model(*inputs, **kwargs, output_pooled=False, return_dict=True)
        indices = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, indices])
        return CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs),
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


class GRTForSequenceClassification(GRTPreTrainedModel):
    """A linear classifier or regressor on the sentence vector."""

    _keys_to_ignore_on_load_unexpected: ClassVar = [*_UNUSED_TENSOR_PATTERNS, r"^lm_head\."]

    def __init__(self, config: GRTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = GRTModel(config)
        self.classifier = InputDtypeLinear(config.hidden_size, config.num_labels, "random")
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        outputs = self.model(input_ids, attention_mask, inputs_embeds=inputs_embeds, **kwargs, return_dict=True)
        vectors = outputs.pooler_output
        if vectors is None:  # the model has no sentence head
            states = outputs.last_hidden_state
            mask = states.new_ones(states.shape[:2]) if attention_mask is None else attention_mask
            vectors = pool_states(states, mask.bool(), None, None)
        # Scale the unit vectors to an RMS of 1, which is the input scale that usual learning rates assume.
        logits = self.classifier(upcast(vectors) * math.sqrt(vectors.shape[1]))
        return SequenceClassifierOutput(
            loss=None if labels is None else self.loss_function(labels, logits, self.config, **kwargs),
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


# `save_pretrained` copies the code of a registered class into the checkpoint.
GRTModel.register_for_auto_class("AutoModel")
GRTForCausalLM.register_for_auto_class("AutoModelForCausalLM")
GRTForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
