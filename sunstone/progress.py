"""Progress messages."""

import sys

from tqdm.auto import tqdm


def log_message(message: str) -> None:
    """Print `message` to standard error without corrupting an active progress bar."""
    tqdm.write(message, file=sys.stderr)
