"""The Parquet output of `grt embed`: the columns `text` and `embedding`, followed by the input's other columns."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..files.arrow import read_other_columns
from .job import Job
from .source import Corpus


def write_parquet(corpus: Corpus, job: Job, path: Path, fingerprint: str) -> None:
    """Write one row group for each chunk of `corpus`, with its vectors from `job`."""
    dimension = job.shape[1]
    other_fields, other_batches = read_other_columns(corpus.table, corpus.column)
    fields = [pa.field("text", pa.string()), pa.field("embedding", pa.list_(pa.float32(), dimension)), *other_fields]
    schema = pa.schema(_deduplicate_names(fields), metadata={"grt_model_fingerprint": fingerprint})
    buffered = pa.schema(other_fields).empty_table()
    with (
        path.open("wb") as stream,  # pyarrow cannot open every valid file name
        pq.ParquetWriter(stream, schema, use_dictionary=False, write_statistics=False) as writer,
    ):
        for chunk in corpus.iter_checked_chunks():
            row_count = len(chunk.texts)
            while other_fields and len(buffered) < row_count:
                if (batch := next(other_batches, None)) is None:
                    raise ValueError(f"{corpus.path} changed while it was being read")
                buffered = pa.concat_tables([buffered, pa.Table.from_arrays(batch, schema=buffered.schema)])
            vectors = pa.FixedSizeListArray.from_arrays(job.read(chunk.start, row_count).ravel(), dimension)
            columns = [pa.array(chunk.texts, pa.string()), vectors, *buffered.slice(0, row_count).columns]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
            buffered = buffered.slice(row_count)


def _deduplicate_names(fields: list[pa.Field]) -> Iterable[pa.Field]:
    """Rename each field whose name is empty or already used: a second `text` becomes `text_1`."""
    original_names = {field.name for field in fields}
    used_names = {""}
    for field in fields:
        if field.name in used_names:
            candidates = (f"{field.name or 'column'}_{number}" for number in count(1))
            field = field.with_name(next(name for name in candidates if name not in original_names | used_names))
        used_names.add(field.name)
        yield field
