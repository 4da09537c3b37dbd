"""Use GRT as a LlamaIndex embedding model, without torch. Requires `llama-index-core`.

python examples/llamaindex_retriever.py
"""

import asyncio

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding

import grt

NOTES = [
    "Reset your password from the account page.",
    "Parcels arrive within three working days.",
    "The kitchen serves lunch from noon to two.",
]


class GRTEmbedding(BaseEmbedding):
    _encoder: grt.Encoder

    def __init__(self, path_or_id: str | None = None) -> None:
        # The default batch size of 10 is too small to keep the engine's threads busy.
        super().__init__(model_name=path_or_id or "grt", embed_batch_size=2048)
        self._encoder = grt.Encoder(path_or_id)

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._encoder.encode_document(texts).tolist()

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._encoder.encode_document(text).tolist()

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._encoder.encode_query(query).tolist()

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)


def main() -> None:
    index = VectorStoreIndex.from_documents([Document(text=note) for note in NOTES], embed_model=GRTEmbedding())
    for node in index.as_retriever(similarity_top_k=2).retrieve("I forgot my password"):
        print(f"{node.get_score():6.3f}  {node.text}")


if __name__ == "__main__":
    main()
