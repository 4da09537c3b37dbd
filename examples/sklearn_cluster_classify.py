"""Cluster and classify texts with scikit-learn, without torch. Requires `scikit-learn`.

python examples/sklearn_cluster_classify.py
"""

from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

import grt

LABELS = {
    "I forgot my password.": "account",
    "My password is rejected when I log in.": "account",
    "How do I change my login password?": "account",
    "My parcel has not arrived.": "delivery",
    "When will the parcel be delivered?": "delivery",
    "The courier lost my parcel.": "delivery",
}


def cluster_texts(encoder: grt.Encoder, texts: list[str], cluster_count: int) -> list[int]:
    """Return each text's cluster index. Use `HDBSCAN` instead if the number of clusters is unknown."""
    return KMeans(cluster_count, n_init=10, random_state=0).fit_predict(encoder.encode(texts)).tolist()


def train_classifier(encoder: grt.Encoder, texts: list[str], labels: list[str]) -> Pipeline:
    """Return a pipeline whose `predict` takes texts. Unit vectors have small values, so it regularizes weakly."""
    return make_pipeline(FunctionTransformer(encoder.encode), LogisticRegression(alpha=0.1)).fit(texts, labels)


def main() -> None:
    encoder = grt.Encoder()
    texts = list(LABELS)
    for cluster_index, text in zip(cluster_texts(encoder, texts, 2), texts, strict=True):
        print(f"cluster {cluster_index}: {text}")
    classifier = train_classifier(encoder, texts, list(LABELS.values()))
    new_texts = ["I cannot sign in.", "Where is my package?"]
    for label, text in zip(classifier.predict(new_texts), new_texts, strict=True):
        print(f"{label}: {text}")


if __name__ == "__main__":
    main()
