"""Use GRT as a Chroma embedding function, without torch. Requires `chromadb`.

python examples/chroma_store.py
"""

from typing import Any

import chromadb
from chromadb.utils.embedding_functions import register_embedding_function

import grt

NOTES = [
    "Reset your password from the account page.",
    "Parcels arrive within three working days.",
    "The kitchen serves lunch from noon to two.",
]


@register_embedding_function  # lets Chroma rebuild the function when it opens a stored collection
class GRTEmbeddingFunction(chromadb.EmbeddingFunction):
    def __init__(self, path_or_id: str | None = None) -> None:
        self.path_or_id = path_or_id
        self.encoder = grt.Encoder(path_or_id)

    def __call__(self, input: chromadb.Documents) -> chromadb.Embeddings:
        return list(self.encoder.encode_document(input))

    def embed_query(self, input: chromadb.Documents) -> chromadb.Embeddings:
        return list(self.encoder.encode_query(input))

    def default_space(self) -> Any:
        return "cosine"

    @staticmethod
    def name() -> str:
        return "grt"

    def get_config(self) -> dict[str, Any]:
        return {"path_or_id": self.path_or_id}

    @staticmethod
    def build_from_config(config: dict[str, Any]) -> GRTEmbeddingFunction:
        return GRTEmbeddingFunction(**config)


def build_collection(texts: list[str]) -> chromadb.Collection:
    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    collection = client.get_or_create_collection("notes", embedding_function=GRTEmbeddingFunction())
    collection.upsert(ids=[str(index) for index in range(len(texts))], documents=texts)
    return collection


def main() -> None:
    result: Any = build_collection(NOTES).query(query_texts=["I forgot my password"], n_results=2)
    for distance, text in zip(result["distances"][0], result["documents"][0], strict=True):
        print(f"{1 - distance:6.3f}  {text}")


if __name__ == "__main__":
    main()
