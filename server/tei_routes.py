"""The routes and schemas of text-embeddings-inference (TEI) 1.10, for an embedding model."""

import asyncio
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, StrictBool
from pydantic_core import to_json

from .batching import MAX_BATCH_CHARACTERS, MAX_BATCH_TEXTS, EncodeOptions
from .errors import InvalidInputError
from .inputs import Dimensions, Texts, TokenIds
from .middleware import HEALTH_PATHS
from .service import Embeddings, EmbeddingService
from .tokens import Token, describe_tokens

_CHARACTERS_PER_VECTOR = 100  # the tokens of this many characters take about as much memory as one vector


class EncodeParameters(BaseModel):
    prompt_name: str | None = None
    truncate: StrictBool | None = Field(default=None, description="If false, a text that is too long is an error.")
    truncation_direction: Literal["Right", "right", "Left", "left"] | None = None


class EmbedRequest(EncodeParameters):
    inputs: Texts
    dimensions: Dimensions = None
    normalize: StrictBool | None = Field(None, description="Ignored: vectors always have unit length.")


class SimilarityInputs(BaseModel):
    source_sentence: Texts
    sentences: Texts


class SimilarityRequest(BaseModel):
    inputs: SimilarityInputs
    parameters: EncodeParameters | None = None


class TokenizeRequest(BaseModel):
    inputs: Texts
    add_special_tokens: StrictBool = True
    prompt_name: str | None = None


class DecodeRequest(BaseModel):
    ids: TokenIds
    skip_special_tokens: StrictBool = True


class EmbedError(BaseModel):
    error: str
    error_type: str


_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"model": EmbedError}}


def add_embedding_routes(app: FastAPI, service: EmbeddingService) -> None:
    async def embed_texts(
        request: Request, texts: list[str], parameters: EncodeParameters, dimensions: int | None = None
    ) -> Embeddings:
        service.admit_inputs(request, len(texts))
        direction = parameters.truncation_direction
        side: Any = direction and direction.lower()
        embeddings = await service.embed_texts(texts, dimensions, EncodeOptions(parameters.prompt_name, side))
        if parameters.truncate is False and embeddings.is_truncated.any():
            raise InvalidInputError(
                f"input {embeddings.is_truncated.argmax()} has more than the model's maximum length of "
                f'{service.encoder.max_seq_length:,} tokens: shorten it, or send "truncate": true'
            )
        return embeddings

    @app.post("/invocations", response_model=list[list[float]], responses=_ERRORS)
    @app.post("/", response_model=list[list[float]], responses=_ERRORS)
    @app.post("/embed", response_model=list[list[float]], responses=_ERRORS)
    async def embed_inputs(body: EmbedRequest, request: Request) -> Response:
        """Embed texts."""
        embeddings = await embed_texts(request, body.inputs, body, body.dimensions)
        return embeddings.to_response(b"[", lambda index: embeddings.vectors[index].tolist(), b"]")

    @app.post("/similarity", responses=_ERRORS)
    async def compute_similarity(body: SimilarityRequest, request: Request) -> list[float]:
        """Compute the cosine of `source_sentence` with each of `sentences`."""
        if len(body.inputs.source_sentence) != 1:
            raise InvalidInputError("source_sentence must be one string")
        texts = body.inputs.source_sentence + body.inputs.sentences
        vectors = (await embed_texts(request, texts, body.parameters or EncodeParameters())).vectors
        return (vectors[1:] @ vectors[0]).tolist()


def add_tokenizer_routes(app: FastAPI, service: EmbeddingService) -> None:
    encoder = service.encoder

    def admit_inputs(request: Request, inputs: list[Any], unit: str) -> None:
        length = sum(map(len, inputs))
        if length > service.limits.max_tokenize_characters:
            limit = service.limits.max_tokenize_characters
            raise InvalidInputError(f"the request has {length:,} {unit}, and the limit is {limit:,}")
        service.admit_inputs(request, len(inputs))
        request.state.reservation.acquire(text_count=length // _CHARACTERS_PER_VECTOR)

    @app.post("/tokenize", response_model=list[list[Token]], responses=_ERRORS)
    async def tokenize_inputs(body: TokenizeRequest, request: Request) -> Response:
        """List each text's tokens, without truncation. Offsets count the UTF-8 bytes of the prompt and the text."""
        service.check_prompt_name(body.prompt_name)
        admit_inputs(request, body.inputs, "characters")
        prompt = encoder.get_prompt(body.prompt_name)

        def serialize_tokens() -> bytes:
            return to_json([describe_tokens(encoder, prompt + text, body.add_special_tokens) for text in body.inputs])

        return Response(await asyncio.to_thread(serialize_tokens), media_type="application/json")

    @app.post("/decode", responses=_ERRORS)
    async def decode_ids(body: DecodeRequest, request: Request) -> list[str]:
        """Convert token ids to text."""
        admit_inputs(request, body.ids, "token ids")

        def decode_rows() -> list[str]:
            return [encoder.decode_ids(ids, skip_special_tokens=body.skip_special_tokens) for ids in body.ids]

        try:
            return await asyncio.to_thread(decode_rows)
        except ValueError:
            raise InvalidInputError("ids contains a value that is not in the model's vocabulary") from None


def add_status_routes(app: FastAPI, service: EmbeddingService) -> None:
    info = {
        "model_id": service.model_name,
        "model_sha": None,
        "model_dtype": "float32",
        "served_model_name": service.model_name,
        "model_type": {"embedding": {"pooling": service.encoder.pooling_mode}},
        "max_concurrent_requests": service.limits.max_connections,
        "max_input_length": service.encoder.max_seq_length,
        "max_batch_tokens": MAX_BATCH_CHARACTERS // 4,  # an estimate: batches are limited by characters
        "max_batch_requests": MAX_BATCH_TEXTS,
        "max_client_batch_size": service.limits.max_request_texts,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": version("grt-embedding"),
        "sha": None,
        "docker_label": None,
    }

    @app.get("/info", responses=_ERRORS)
    async def get_info() -> dict[str, Any]:
        """Describe the model and the server's limits."""
        return info

    async def get_health() -> dict[str, str]:
        """Return 200 if the server can answer a request now. No API key is needed."""
        await service.check_health()
        return {"status": "ok"}

    for path in HEALTH_PATHS:
        app.get(path, responses={503: {"model": EmbedError}})(get_health)
