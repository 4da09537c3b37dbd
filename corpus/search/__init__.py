"""`grt search`: passages of files and directories, ranked by meaning and keywords together."""

from .searcher import Hit, Match, Searcher, search_corpus
from .skipped import SkippedFile

__all__ = ["Hit", "Match", "Searcher", "SkippedFile", "search_corpus"]
