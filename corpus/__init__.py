"""Embedding and searching a file of texts, one chunk at a time."""
