"""Run a teacher on tokenized texts: in bfloat16 on a GPU, and on a CPU in int8, behind a cache keyed by the text."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoModel

from grt.files.atomic import atomic_file

_GPU_BATCH_TOKENS = 80_000
_CPU_BATCH_TOKENS = 512
_COMMIT_TEXT_COUNT = 4096


class PackedTokens(NamedTuple):
    ids: np.ndarray  # of all texts, concatenated
    lengths: np.ndarray

    @classmethod
    def from_texts(cls, tokenizer: Tokenizer, texts: list[str]) -> PackedTokens:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        return cls(np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64))

    def iter_batches(
        self, rows: np.ndarray, token_count: int, device: str
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Yield rows, padded ids and mask for batches of about `token_count` tokens. `rows` go from long to short."""
        ids, lengths = (torch.from_numpy(array).to(device) for array in self)
        starts = lengths.cumsum(0) - lengths
        device_rows = torch.from_numpy(rows).to(device)
        first = 0
        while first < len(rows):
            width = int(self.lengths[rows[first]])
            batch = slice(first, first := first + max(1, token_count // width))
            columns = torch.arange(width, device=device)
            mask = columns < lengths[device_rows[batch], None]
            yield rows[batch], ids[starts[device_rows[batch], None] + columns * mask].long(), mask.long()


def pool_states(states: Tensor, mask: Tensor, uses_cls: bool = False) -> Tensor:
    return F.normalize(states[:, 0].float() if uses_cls else (states * mask[..., None]).sum(1, dtype=torch.float32))


class _HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export_int8(path_or_id: str, output_path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    model = _HiddenStates(AutoModel.from_pretrained(path_or_id, dtype=torch.float32, attn_implementation="eager"))
    example = torch.ones(2, 5, dtype=torch.long), torch.ones(2, 5, dtype=torch.long)
    shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),) * 2
    program = torch.onnx.export(model.eval(), example, dynamic_shapes=shapes, verbose=False)
    assert program is not None
    proto = program.model_proto
    del proto.graph.value_info[:]  # the quantizer transposes weights, which contradicts the recorded shapes
    with atomic_file(output_path) as temporary_path:
        quantize_dynamic(proto, temporary_path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)


@dataclass
class Teacher:
    """A transformers model with its pooling. `directory` holds its int8 form and its cached labels."""

    path_or_id: str
    directory: Path
    uses_cls: bool = False
    int8_repo_id: str | None = None  # a published int8 form, which is faster than `export_int8`'s

    @cached_property
    def _gpu_model(self) -> nn.Module:
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN compiles a kernel for each new shape
        return _HiddenStates(AutoModel.from_pretrained(self.path_or_id, dtype=torch.bfloat16)).cuda().eval()

    @cached_property
    def _int8_session(self) -> Any:
        import onnxruntime

        if self.int8_repo_id:
            path = Path(hf_hub_download(self.int8_repo_id, "onnx/model_quantized.onnx"))
        elif not (path := self.directory / "int8.onnx").exists():
            export_int8(self.path_or_id, path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(path, options)

    def _run_int8(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
        feed = {node.name: inputs[node.name].numpy() for node in self._int8_session.get_inputs()}
        return pool_states(torch.from_numpy(self._int8_session.run(None, feed)[0]), mask, self.uses_cls)

    def _label_on_cpu(self, texts: list[str], tokens: PackedTokens, rows: np.ndarray) -> Tensor:
        self.directory.mkdir(parents=True, exist_ok=True)
        keys = [hashlib.sha256(text.encode()).digest()[:16] for text in texts]
        with closing(sqlite3.connect(self.directory / "labels.sqlite", timeout=600)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS labels (key BLOB PRIMARY KEY, vector BLOB)")

            def read_label(key: bytes) -> bytes:
                row = cache.execute("SELECT vector FROM labels WHERE key = ?", (key,)).fetchone()
                return row[0] if row else b""

            missing = rows[[not read_label(keys[row]) for row in rows]]
            for start in range(0, len(missing), _COMMIT_TEXT_COUNT):
                entries: list[tuple[bytes, bytes]] = []
                for batch, ids, mask in tokens.iter_batches(
                    missing[start : start + _COMMIT_TEXT_COUNT], _CPU_BATCH_TOKENS, "cpu"
                ):
                    vectors = self._run_int8(ids, mask).half().numpy()
                    entries += zip((keys[row] for row in batch), map(bytes, vectors), strict=True)
                with cache:
                    cache.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", entries)
            data = bytearray().join(map(read_label, keys))
        return torch.frombuffer(data, dtype=torch.float16).view(len(keys), -1).float()

    @torch.no_grad()
    def label_texts(self, texts: list[str], tokens: PackedTokens) -> Tensor:
        """Return a unit vector for each text. A GPU computes them faster than the cache could store them."""
        rows = np.argsort(-tokens.lengths, kind="stable")
        if not torch.cuda.is_available():
            return self._label_on_cpu(texts, tokens, rows)
        batches = tokens.iter_batches(rows, _GPU_BATCH_TOKENS, "cuda")
        vectors = [pool_states(self._gpu_model(ids, mask), mask, self.uses_cls) for _, ids, mask in batches]
        return torch.cat(vectors)[torch.from_numpy(rows.argsort())]
