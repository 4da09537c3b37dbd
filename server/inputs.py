"""Request fields that both protocols share. The validators stop at the first error; pydantic would list them all."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from .errors import APIError, InvalidInputError

_TOKEN_IDS_MESSAGE = (
    "the input is token ids, which may belong to another model's tokenizer: send the text itself. "
    "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
)


def parse_texts(value: Any) -> list[str]:
    """Validate a string or a list of strings, and return a list."""
    items = value if isinstance(value, list) else [value]
    if not items:
        raise APIError(400, "the input is an empty list", tei_type="Empty")
    for index, item in enumerate(items):
        if item == "":
            raise APIError(400, f"input {index} is empty", tei_type="Empty")
        if type(item) is str:
            continue
        if isinstance(value, list) and type(item[0] if isinstance(item, list) and item else item) is int:
            raise APIError(400, _TOKEN_IDS_MESSAGE)
        raise InvalidInputError(f"input {index} is not a string")
    return items


def parse_token_ids(value: Any) -> list[list[int]]:
    """Validate a list of token ids or a list of such lists, and return the latter."""
    rows = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    for index, row in enumerate(rows):
        if row == []:
            raise APIError(400, f"input {index} is empty", tei_type="Empty")
        if not (isinstance(row, list) and all(type(token_id) is int and 0 <= token_id < 2**32 for token_id in row)):
            raise InvalidInputError(f"input {index} is not a list of token ids")
    return rows


_Text = Annotated[str, Field(min_length=1)]
_TextList = Annotated[list[_Text], Field(min_length=1)]
# The types are Any because pydantic's str rejects lone surrogates, which the encoder accepts.
Texts = Annotated[Any, BeforeValidator(parse_texts, json_schema_input_type=_Text | _TextList)]
TokenIds = Annotated[Any, BeforeValidator(parse_token_ids, json_schema_input_type=list[int] | list[list[int]])]
Dimensions = Annotated[StrictInt, Field(ge=1)] | None
