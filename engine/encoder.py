"""`grt.Encoder`: converts texts to unit vectors on a CPU, without torch."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import call
from typing import Any, Literal

import numpy as np

from .. import explain_missing_extra
from .checkpoint import Unsupported, find_checkpoint_directory, read_config, read_pipeline
from .fingerprint import compute_fingerprint
from .inputs import check_truncate_dim, convert_to_texts, convert_to_vectors, is_left_truncation, select_prompt
from .native import NativeModel
from .scheduling import partition_texts
from .similarity import FUNCTION_NAMES, compute_pairwise_similarities, compute_similarity_matrix
from .threads import count_usable_cores, parallel_for, run_with_task_queue
from .tokenizer import load_tokenizer
from .weights import read_weights

type Texts = str | Iterable[str]


class Encoder:
    """A GRT checkpoint (a directory or Hub id, by default the shipped one) in the native engine.

    `precision="float32"` disables the 16-bit integer products. `threads` defaults to the number of usable cores.
    An encoder is thread-safe, and a text's vector does not depend on the rest of its batch.
    """

    def __init__(
        self,
        path_or_id: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        precision: Literal["auto", "float32"] = "auto",
        threads: int | None = None,
        max_seq_length: int | None = None,
    ) -> None:
        if precision not in ("auto", "float32"):
            raise ValueError(f"precision must be 'auto' or 'float32', got {precision!r}")
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be >= 1, got {threads}")
        self._options: dict[str, Any] = {"precision": precision, "threads": threads}
        self.folder = find_checkpoint_directory(path_or_id, revision)
        self.config = read_config(self.folder)
        self._pipeline = read_pipeline(self.folder, self.config)
        self.threads = threads or count_usable_cores()

        def initialize_model() -> None:
            weights = read_weights(self.folder, self.config, self._pipeline.mean_pooling)
            self._model = NativeModel(weights, allow_int16=precision == "auto")

        def initialize_tokenizer() -> None:
            self._tokenizer = load_tokenizer(self.folder, self._pipeline.lower_case)

        parallel_for(call, [initialize_model, initialize_tokenizer], self.threads)
        self.max_seq_length = self._pipeline.max_seq_length if max_seq_length is None else max_seq_length
        hidden_size: int = self.config["hidden_size"]
        self.dimension = min(hidden_size, self._pipeline.truncate_dim or hidden_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the directory and the options. Unpickling loads the checkpoint again."""
        return partial(type(self), self.folder, max_seq_length=self.max_seq_length, **self._options), ()

    @property
    def max_seq_length(self) -> int:
        return self._pipeline.max_seq_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        min_length = self._tokenizer.special_token_count + 1
        max_length = self.config["max_position_embeddings"]
        if not min_length <= length <= max_length:
            raise ValueError(f"max_seq_length must be from {min_length} to {max_length}, got {length}")
        self._pipeline = replace(self._pipeline, max_seq_length=length)
        vars(self).pop("fingerprint", None)

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self._pipeline.prompts)

    @property
    def pooling_mode(self) -> str:
        return "mean" if self._pipeline.mean_pooling else "circular"

    @property
    def similarity_fn_name(self) -> str:
        return self._pipeline.similarity_fn_name

    @cached_property
    def fingerprint(self) -> str:
        """32 hex digits that identify the weights, the tokenizer and the settings that determine a vector."""
        weights = self._model.weights.arrays.values()
        precision = self._options["precision"]
        return compute_fingerprint(self.config, self._pipeline, precision, self._tokenizer.source, weights)

    def status(self) -> str:
        """Describe the instruction set, precision and thread count in use."""
        instruction_set, _, product_type = self._model.variant.partition("_")
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"native engine: {instruction_set}, {product_type or 'float32'} products, {threads}"

    def get_embedding_dimension(self) -> int:
        return self.dimension

    def get_sentence_embedding_dimension(self) -> int:
        """Return `dimension`. Many libraries call sentence-transformers' getter by this name."""
        return self.dimension

    def get_prompt(self, prompt_name: str | None = None) -> str:
        """Return the checkpoint's prompt of that name, or for None its default prompt. It can be empty."""
        return select_prompt(self._pipeline.prompts, prompt_name, self._pipeline.default_prompt_name)

    def encode(
        self,
        texts: Texts,
        truncate_dim: int | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        normalize_embeddings: bool = True,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        precision: Literal["float32"] | None = None,
        device: Literal["cpu"] | None = None,
    ) -> Any:
        """Return a float32 unit row for each text, or one vector for a str. A text with no tokens gives zeros.

        `truncate_dim` keeps the first values of each vector, rescaled to unit length unless `normalize_embeddings` is
        false. `prompt` is prepended to each text, and defaults to `get_prompt(prompt_name)`. The other parameters are
        those of sentence-transformers. `batch_size` has no effect, because the engine forms its own batches.
        """
        if precision not in (None, "float32") or (device is not None and str(device) != "cpu"):
            raise Unsupported(f"The engine returns float32 on the CPU, got {precision=} and {device=}. Use grt.load")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be >= 1, got {batch_size}")
        if not normalize_embeddings and not self._pipeline.is_normalized:
            raise Unsupported(f"normalize_embeddings=False requires grt.load for the mean pooling of {self.folder}")
        batch = convert_to_texts(texts)
        check_truncate_dim(truncate_dim, self.dimension)
        dimension = truncate_dim or self.dimension
        native_dimension = dimension if normalize_embeddings else self.config["hidden_size"]
        prompt = self.get_prompt(prompt_name) if prompt is None else prompt
        if show_progress_bar:
            from tqdm.auto import tqdm

            with tqdm(total=len(batch), desc="Encoding", unit=" texts") as progress_bar:
                vectors, _ = self._encode_batch(batch, native_dimension, prompt, report_progress=progress_bar.update)
        else:
            vectors, _ = self._encode_batch(batch, native_dimension, prompt)
        if not normalize_embeddings:
            vectors = np.ascontiguousarray(vectors[:, :dimension])
        result = _convert_to_tensor(vectors) if convert_to_tensor else vectors if convert_to_numpy else list(vectors)
        return result[0] if isinstance(texts, str) else result

    def encode_query(self, texts: Texts, truncate_dim: int | None = None, **options: Any) -> Any:
        """Call `encode` with the checkpoint's prompt for queries, unless `options` select another."""
        options["prompt_name"] = options.get("prompt_name") or "query"
        return self.encode(texts, truncate_dim, **options)

    def encode_document(self, texts: Texts, truncate_dim: int | None = None, **options: Any) -> Any:
        """Call `encode` with the checkpoint's prompt for documents, unless `options` select another."""
        options["prompt_name"] = options.get("prompt_name") or "document"
        return self.encode(texts, truncate_dim, **options)

    def encode_with_counts(
        self,
        texts: Texts,
        truncate_dim: int | None = None,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncation_side: Literal["left", "right"] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors of `encode`, and each text's token count before truncation.

        A count exceeds `max_seq_length` exactly if the text was truncated. For a very long text it is a lower bound.
        `truncation_side="left"` keeps the end of a text. The default is the checkpoint's side.
        """
        check_truncate_dim(truncate_dim, self.dimension)
        vectors, token_counts = self._encode_batch(
            convert_to_texts(texts),
            truncate_dim or self.dimension,
            self.get_prompt(prompt_name) if prompt is None else prompt,
            truncation_side=truncation_side,
            count_all=True,
        )
        counts = np.array(token_counts, np.int64)
        return (vectors[0], counts.reshape(())) if isinstance(texts, str) else (vectors, counts)

    def encode_rows(self, texts: list[str], truncate_dim: int | None = None) -> tuple[np.ndarray, int]:
        """Return the vectors that `grt embed` stores for `texts`, and the number of truncated texts."""
        check_truncate_dim(truncate_dim, self.dimension)
        vectors, token_counts = self._encode_batch(
            convert_to_texts(texts), truncate_dim or self.dimension, self.get_prompt()
        )
        return vectors, int(np.count_nonzero(np.array(token_counts) > self.max_seq_length))

    def _encode_batch(
        self,
        texts: list[str],
        dimension: int,
        prompt: str,
        *,
        truncation_side: str | None = None,
        count_all: bool = False,
        report_progress: Callable[[int], object] | None = None,
    ) -> tuple[np.ndarray, list[int]]:
        pipeline = self._pipeline
        max_length = pipeline.max_seq_length
        truncate_left = pipeline.truncate_left if truncation_side is None else is_left_truncation(truncation_side)
        prompt_length = 0
        if prompt and not pipeline.include_prompt:
            special_tokens = pipeline.special_tokens
            prompt_length = self._tokenizer.count_prompt_tokens(prompt, max_length, truncate_left, special_tokens)
        vectors = np.empty((len(texts), dimension), np.float32)
        token_counts = [0] * len(texts)

        def encode_chunk(chunk: slice, task_queue: int | None = None) -> None:
            rows, token_counts[chunk] = self._tokenizer.tokenize_batch(
                texts[chunk], max_length, prompt, truncate_left, count_all
            )
            chunk_vectors = vectors[chunk]
            self._model.encode(rows, chunk_vectors, prompt_length, None, task_queue)
            if not math.isfinite(chunk_vectors.sum()):
                raise FloatingPointError(f"The weights in {self.folder} overflow: a vector contains NaN or infinity")
            if report_progress:
                report_progress(len(rows))

        chunks = [slice(1)] if len(texts) == 1 else list(partition_texts(texts, self.threads))
        if len(chunks) == 1:  # the native library then distributes the chunk's work among the threads
            run_with_task_queue(partial(encode_chunk, chunks[0]), self.threads)
        else:
            parallel_for(encode_chunk, chunks, self.threads)
        return vectors, token_counts

    def similarity(self, a: Texts | np.ndarray, b: Texts | np.ndarray) -> np.ndarray:
        """Return the matrix of `similarity_fn_name` between `a` and `b`, each of which is texts or vectors."""
        return compute_similarity_matrix(*self._prepare_similarity(a, b))

    def similarity_pairwise(self, a: Texts | np.ndarray, b: Texts | np.ndarray) -> np.ndarray:
        """Return `similarity_fn_name` between `a[i]` and `b[i]`, for each i."""
        return compute_pairwise_similarities(*self._prepare_similarity(a, b))

    def _prepare_similarity(self, a: Any, b: Any) -> tuple[np.ndarray, np.ndarray, str]:
        name = self.similarity_fn_name
        # Every function but the cosine depends on the vectors' lengths, and the engine's are always 1.
        has_unit_vectors = self._pipeline.is_normalized and self.dimension == self.config["hidden_size"]
        if name not in FUNCTION_NAMES or (name != "cosine" and not has_unit_vectors):
            raise Unsupported(f"similarity_fn_name={name!r} requires grt.load for the vectors of {self.folder}")
        return convert_to_vectors(a, "a", self.encode), convert_to_vectors(b, "b", self.encode), name

    def list_tokens(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, str, bool]]:
        """Return each token's id, its string, and whether the post-processor added it. No prompt or limit applies."""
        return self._tokenizer.list_tokens(text, add_special_tokens)

    def decode_ids(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Return the text of the token ids `ids`."""
        return self._tokenizer.decode_ids(ids, skip_special_tokens)


def _convert_to_tensor(vectors: np.ndarray) -> Any:
    with explain_missing_extra():
        import torch

    return torch.from_numpy(vectors)
