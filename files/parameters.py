"""Parameter names in error messages: the Python spelling by default, and flags inside the `grt` command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ParameterFormatter = Callable[[str, object], str]


def _format_keyword(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


# A stack, and not a context variable, because worker threads format messages too.
_formatters: list[ParameterFormatter] = [_format_keyword]


def format_parameter(name: str, value: object = None) -> str:
    """Return the parameter `name`, with `value` unless that is None, as the current caller would pass it.

    `format_parameter("overwrite", True)` is "`overwrite=True`" in Python, and "--overwrite" in the `grt` command.
    """
    return _formatters[-1](name, value)


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Make `format_parameter` call `formatter` inside the block, in every thread."""
    _formatters.append(formatter)
    try:
        yield
    finally:
        _formatters.pop()
