"""Implement LangChain's `Embeddings`, which all of its vector stores accept, without torch. Requires `langchain-core`.

python examples/langchain_store.py
"""

from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

import grt

NOTES = [
    "Reset your password from the account page.",
    "Parcels arrive within three working days.",
    "The kitchen serves lunch from noon to two.",
]


class GRTEmbeddings(Embeddings):
    def __init__(self, path_or_id: str | None = None) -> None:
        self.model = grt.Encoder(path_or_id)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.model.encode_document(texts).tolist()

    def embed_query(self, text: str) -> list[float]:
        return self.model.encode_query(text).tolist()


def main() -> None:
    store = InMemoryVectorStore.from_texts(NOTES, GRTEmbeddings())
    for document, score in store.similarity_search_with_score("I forgot my password", k=2):
        print(f"{score:6.3f}  {document.page_content}")


if __name__ == "__main__":
    main()
