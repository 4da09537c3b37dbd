"""Error responses in each protocol's format. No message contains a request's text."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TEI_TYPES = {429: "Overloaded", 503: "Unhealthy"}
# text-embeddings-inference derives the status from the error type.
_TEI_STATUSES = {"Empty": 400, "Validation": 422, "Backend": 424}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1", "Connection": "close"},
}


class APIError(Exception):
    """An error to send to the client.

    `status` applies under /v1. On the text-embeddings-inference (TEI) routes, `tei_type` overrides it, if set.
    """

    def __init__(self, status: int, message: str, *, parameter: str | None = None, tei_type: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter
        self.tei_type = tei_type

    def to_response(self, path: str) -> JSONResponse:
        """Format the error for the protocol that `path` belongs to."""
        headers = _HEADERS.get(self.status)
        if path.startswith("/v1/"):
            error = {
                "message": str(self),
                "type": _OPENAI_TYPES.get(self.status, "invalid_request_error"),
                "param": self.parameter,
                "code": _OPENAI_CODES.get(self.status),
            }
            return JSONResponse({"error": error}, self.status, headers)
        status = _TEI_STATUSES[self.tei_type] if self.tei_type else self.status
        error_type = self.tei_type or _TEI_TYPES.get(status, "Validation")
        if path == "/embeddings":
            return JSONResponse({"message": str(self), "code": status, "type": error_type}, status, headers)
        return JSONResponse({"error": str(self), "error_type": error_type}, status, headers)


class InvalidInputError(APIError):
    """A well-formed request with an invalid value: 400 in OpenAI's protocol, and 422 in TEI's."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(400, message, parameter=parameter, tei_type="Validation")


async def handle_error(request: Request, error: Exception) -> Response:
    """Convert an exception from routing, validation or a route into a response."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        response = APIError(error.status_code, error.detail).to_response(path)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error = _convert_validation_error(error.errors()[0])
    assert isinstance(error, APIError)
    return error.to_response(path)


def _convert_validation_error(details: dict[str, Any]) -> APIError:
    location = details["loc"][1:]
    if details["type"] == "json_invalid":
        return APIError(400, f"the body is not valid JSON ({details['ctx']['error']}, at character {location[-1]})")
    if not location:
        return InvalidInputError("the body must be a JSON object, sent with `Content-Type: application/json`")
    return InvalidInputError(f"{'.'.join(map(str, location))}: {details['msg']}", location[0])
