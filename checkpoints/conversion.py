"""`grt convert`: a published or causal checkpoint, converted to one that sentence-transformers loads."""

from ..files.atomic import StrPath
from .loading import load_grt
from .model_output import check_model_output


def convert(source: StrPath, output: StrPath, overwrite: bool = False, revision: str | None = None) -> None:
    """Keep the weights' values and dtype. For a causal checkpoint, replace the LM head with circular pooling."""
    check_model_output(output, overwrite, inputs=[source])
    load_grt(source, device="cpu", revision=revision).save(output)
