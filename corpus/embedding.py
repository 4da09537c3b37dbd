"""`grt embed`: writes a vector for each row of a file, in constant memory."""

import hashlib
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm.auto import tqdm

from .. import explain_missing_extra
from ..files.atomic import move_to_output
from ..files.errors import translate_write_errors
from ..files.outputs import Inputs, StrPath, check_output
from ..files.parameters import format_parameter
from .distributed import ProcessGroup, init_process_group
from .encoders import BATCH_SIZE, TextEncoder, as_encoder
from .job import Job
from .source import Corpus

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

logger = logging.getLogger("grt")


class EmbedResult(NamedTuple):
    shape: tuple[int, int]
    truncated_count: int  # rows with more than max_seq_length tokens


def check_vectors_output(output: Path, overwrite: bool, inputs: Inputs) -> None:
    if output.suffix.lower() not in (".npy", ".parquet") or output.is_dir():
        raise ValueError(f"the output must be a file that ends in .npy or .parquet, got {output}")
    check_output(output, overwrite, inputs)
    if output.suffix.lower() == ".parquet":
        # Import pyarrow now, so that a missing dependency fails before embedding starts.
        with explain_missing_extra():
            import pyarrow.parquet  # noqa: F401


def embed_corpus(
    model: TextEncoder | SentenceTransformer,
    corpus: Corpus,
    output: StrPath,
    *,
    dim: int | None = None,
    batch_size: int = BATCH_SIZE,
    overwrite: bool = False,
    progress: bool = True,
) -> tuple[int, int] | None:
    """Write the vector of row i of `corpus` to row i of `output` (.npy or .parquet). Resume an interrupted call.

    `dim` keeps the first `dim` values of each vector, rescaled to unit length. Under a launcher, every process calls
    this function and encodes a shard. Returns the output's shape in the process of rank 0, and None in the others.
    """
    encoder = as_encoder(model, batch_size)
    result = write_vectors(encoder, corpus, Path(output), dim, overwrite, progress)
    if result and result.truncated_count:
        logger.warning("%s: %s", corpus.path, describe_truncation(result.truncated_count, encoder))
    return result.shape if result else None


def describe_truncation(row_count: int, encoder: TextEncoder) -> str:
    return f"{row_count:,} of the rows had more than {encoder.max_seq_length:,} tokens, and were truncated"


def write_vectors(
    encoder: TextEncoder, corpus: Corpus, output: Path, dim: int | None, overwrite: bool, progress: bool
) -> EmbedResult | None:
    check_vectors_output(output, overwrite, [corpus.path])
    if dim is not None and not 0 < dim <= encoder.dimension:
        raise ValueError(f"{format_parameter('dim')} must be from 1 to the model's {encoder.dimension}, got {dim}")
    stats = corpus.compute_stats()
    texts_digest = hashlib.sha256("".join(stats.chunk_digests).encode()).hexdigest()
    shape = (stats.row_count, dim or encoder.dimension)
    job = Job(output, encoder.fingerprint, texts_digest, shape, overwrite, [corpus.path])

    with (
        init_process_group() as group,
        job.acquire(job.identity) if group.rank == 0 else translate_write_errors(job.directory),
    ):
        if group.rank == 0:
            job.allocate_vectors()
        group.wait_for_all()
        job.check_identity()
        _embed_shard(encoder, corpus, job, group, progress and group.rank == 0)
        group.wait_for_all()
        if group.rank != 0:
            return None
        # The finished file is in the work directory, so that a killed process leaves no file elsewhere.
        finished_path = job.vectors_path.with_suffix(output.suffix.lower())
        if finished_path.suffix == ".parquet":
            from .parquet_output import write_parquet

            write_parquet(corpus, job, finished_path, encoder.fingerprint)
        result = EmbedResult(shape, job.count_truncated_rows())
        move_to_output(finished_path, output, overwrite)
        return result


def _embed_shard(encoder: TextEncoder, corpus: Corpus, job: Job, group: ProcessGroup, progress: bool) -> None:
    row_count, dimension = job.shape
    truncate_dim = dimension if dimension < encoder.dimension else None
    pending_write: Future[None] | None = None
    disable = None if progress else True  # with None, tqdm draws only on a terminal
    progress_bar = tqdm(total=row_count, unit=" rows", unit_scale=True, desc="Embedding", disable=disable)
    with progress_bar, ThreadPoolExecutor(1) as writer:  # writes one chunk while the next is encoded
        for index, chunk in enumerate(corpus.iter_checked_chunks()):
            if index % group.size == group.rank and not job.is_chunk_done(chunk.start, len(chunk.texts)):
                vectors, truncated_count = encoder.encode_rows(chunk.texts, truncate_dim)
                if pending_write:
                    pending_write.result()
                pending_write = writer.submit(job.write, chunk.start, vectors, truncated_count)
            progress_bar.update(len(chunk.texts))
        if pending_write:
            pending_write.result()
