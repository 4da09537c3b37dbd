"""sentence-transformers' similarity functions, in NumPy. Distances are negated, so a larger value is more similar."""

import numpy as np

FUNCTION_NAMES = ("cosine", "dot", "euclidean", "manhattan")

_BLOCK_SIZE = 2**20  # elements in the difference array of one block of pairs


def compute_similarity_matrix(a: np.ndarray, b: np.ndarray, function_name: str) -> np.ndarray:
    """Return the similarity of each row of `a` to each row of `b`."""
    _check_dimensions(a, b)
    if function_name == "cosine":
        # Scale the product, because a normalized copy of a large operand takes ten times as long as one query.
        similarities = a @ b.T
        similarities /= _compute_norms(a)[:, None]
        similarities /= _compute_norms(b)
        return similarities
    if function_name == "dot":
        return a @ b.T
    if function_name == "euclidean":
        a = a.astype(np.float64)  # in float32, the subtraction below loses small distances
        b = b.astype(np.float64)
        squared_distances = np.vecdot(a, a)[:, None] + np.vecdot(b, b) - 2 * a @ b.T
        return -np.sqrt(squared_distances.clip(0)).astype(np.float32)
    similarities = np.empty((len(a), len(b)), np.float32)
    block_rows = max(_BLOCK_SIZE // max(b.size, 1), 1)
    for start in range(0, len(a), block_rows):
        rows = slice(start, start + block_rows)
        similarities[rows] = -np.abs(a[rows, None] - b).sum(2)
    return similarities


def compute_pairwise_similarities(a: np.ndarray, b: np.ndarray, function_name: str) -> np.ndarray:
    """Return the similarity of `a[i]` to `b[i]`, for each i."""
    _check_dimensions(a, b)
    if len(a) != len(b):
        raise ValueError(f"a and b must have the same length, got {len(a)} and {len(b)}")
    if function_name == "cosine":
        return np.vecdot(a, b) / _compute_norms(a) / _compute_norms(b)
    if function_name == "dot":
        return np.vecdot(a, b)
    return -np.linalg.norm(a - b, ord=2 if function_name == "euclidean" else 1, axis=1)


def _check_dimensions(a: np.ndarray, b: np.ndarray) -> None:
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"a and b must have the same dimension, got {a.shape[1]} and {b.shape[1]}")


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the length of each row, with a lower bound so that a zero vector has a cosine of 0."""
    return np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-12)
