"""Measure `grt serve` on loopback: throughput relative to the engine and to int8 MiniLM, and behaviour under overload.

python benchmarks/serve.py TABLE [--column sentence1] [--seconds 5] [--no-peer]

The clients share the machine's cores with the server. Each phase ends after `--seconds` or `--requests`.
"""

import argparse
import asyncio
import base64
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from timing import measure_seconds, sample_column

import grt


class LoadGenerator:
    """Clients that each keep one connection and one request open. Every response is checked against the engine."""

    def __init__(self, port: int, texts: list[str], vectors: np.ndarray, duration: float, max_requests: int) -> None:
        self.port = port
        self.texts = texts
        self.vectors = vectors
        self.duration = duration
        self.max_requests = max_requests

    def measure_throughput(
        self, batch_size: int, connection_count: int, encoding: str = "base64"
    ) -> tuple[float, Counter[int]]:
        """Return the texts embedded per second, and the count of each status."""
        batches = [
            np.arange(start, start + batch_size) % len(self.texts) for start in range(0, len(self.texts), batch_size)
        ]
        bodies = [{"input": [self.texts[row] for row in rows], "encoding_format": encoding} for rows in batches]
        requests = islice(cycle(enumerate(map(_format_request, bodies))), self.max_requests)
        statuses: Counter[int] = Counter()
        responses: set[tuple[int, bytes]] = set()  # deduplicated, and parsed after the timing

        async def run_client(deadline: float) -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            with closing(writer):
                for batch_index, request in requests:
                    writer.write(request)
                    status, body = await _read_response(reader)
                    statuses[status] += 1
                    if status == 200:
                        responses.add((batch_index, body))
                    else:
                        await asyncio.sleep(0.25)
                    if time.perf_counter() > deadline:
                        break

        async def run_clients() -> None:
            async with asyncio.timeout(self.duration + 60):
                await asyncio.gather(
                    *(run_client(time.perf_counter() + self.duration) for _ in range(connection_count))
                )

        elapsed = measure_seconds(lambda: asyncio.run(run_clients()))
        for batch_index, body in responses:
            rows = [item["embedding"] for item in json.loads(body)["data"]]
            rows = [np.frombuffer(base64.b64decode(row), "<f4") for row in rows] if encoding == "base64" else rows
            assert np.abs(np.array(rows) - self.vectors[batches[batch_index]]).max() < 1e-6, (
                "the server returned a wrong vector"
            )
        return statuses[200] * batch_size / elapsed, statuses


def _format_request(body: dict) -> bytes:
    content = json.dumps(body).encode()
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return head + b"Content-Length: %d\r\n\r\n" % len(content) + content


async def _read_response(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Parse a response directly, because a client library would use more CPU than the server does."""
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"content-length: (\d+)", head):
        return int(head[9:12]), await reader.readexactly(int(length[1]))
    parts: list[bytes] = []
    while not parts or parts[-1]:
        parts.append((await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2])
    return int(head[9:12]), b"".join(parts)


def load_int8_minilm() -> Callable[[str], object]:
    from huggingface_hub import hf_hub_download
    from onnx_speed import PEER, make_onnx_encoder
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(PEER, "tokenizer.json"))
    encode = make_onnx_encoder(hf_hub_download(PEER, "onnx/model_quantized.onnx"), tokenizer)
    return lambda text: encode([text], 1)


def format_peak_memory(pid: int) -> str:
    status = Path(f"/proc/{pid}/status")
    match = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return f"{int(match[1]) / 1024:.0f} MiB" if match else "unknown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--column", default="sentence1")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--model", default="shipped")
    args = parser.parse_args()
    texts = sample_column(args.table, args.column, 1280)
    encoder = grt.Encoder(args.model)
    vectors = encoder.encode(texts)
    engine_rate = len(texts) / min(measure_seconds(lambda: encoder.encode(texts)) for _ in range(5))
    print(f"{encoder.status()}: {engine_rate:,.0f} texts/s in one call")

    command = [sys.executable, "-m", "grt", "serve", "--port", "0", "--no-api-key", "--device", "cpu"]
    with subprocess.Popen([*command, "--model", args.model], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rpartition(":")[2].partition("/")[0])
            generator = LoadGenerator(port, texts, vectors, args.seconds, args.requests)
            for batch_size, connection_count in [(32, 1), (32, 4), (1, 1), (1, 16)]:
                for encoding in ("base64", "float"):
                    rate, statuses = generator.measure_throughput(batch_size, connection_count, encoding)
                    assert set(statuses) == {200}, statuses
                    label = f"{batch_size} per request, {connection_count} connections, {encoding}"
                    print(f"{label}: {rate:,.0f} texts/s, {rate / engine_rate:.0%} of the engine", flush=True)
            print(f"peak memory so far: {format_peak_memory(server.pid)}")
            for connection_count in (200, 400):
                rate, statuses = generator.measure_throughput(256, connection_count)
                assert set(statuses) == {200, 429}, statuses
                outcome = f"{statuses[200]:,} correct, {statuses[429]:,} rejected"
                peak_memory = format_peak_memory(server.pid)
                print(f"256 per request, {connection_count} connections: {outcome}, peak memory {peak_memory}")
        finally:
            server.terminate()
    if not args.no_peer:
        peer = load_int8_minilm()
        rate = len(texts) / min(measure_seconds(lambda: list(map(peer, texts))) for _ in range(2))
        print(f"all-MiniLM-L6-v2, ONNX int8, one at a time in process: {rate:,.0f} texts/s")


if __name__ == "__main__":
    main()
