"""The routes and schemas of OpenAI's embeddings protocol."""

import base64
import time
from typing import Any, Literal

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from .batching import EncodeOptions
from .errors import APIError
from .inputs import Dimensions, Texts
from .service import EmbeddingService


class OpenAIRequest(BaseModel):
    input: Texts
    model: str | None = Field(None, description="Ignored: the server has one model.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Dimensions = None


class OpenAIEmbedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class OpenAIUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class OpenAIResponse(BaseModel):
    object: Literal["list"]
    model: str
    usage: OpenAIUsage
    data: list[OpenAIEmbedding]


class OpenAIModel(BaseModel):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "grt"


class OpenAIModels(BaseModel):
    data: list[OpenAIModel]
    object: Literal["list"] = "list"


class OpenAIFault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIFault


class OpenAICompatError(BaseModel):
    """The error format of text-embeddings-inference's /embeddings."""

    message: str
    code: int
    type: str


def add_openai_routes(app: FastAPI, service: EmbeddingService) -> None:
    model = OpenAIModel(id=service.model_name, created=int(time.time()))
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": OpenAIError}}

    @app.post("/embeddings", response_model=OpenAIResponse, responses={"4XX": {"model": OpenAICompatError}})
    @app.post("/v1/embeddings", response_model=OpenAIResponse, responses=errors)
    async def create_embeddings(body: OpenAIRequest, request: Request) -> Response:
        """Embed texts."""
        service.admit_inputs(request, len(body.input))
        embeddings = await service.embed_texts(body.input, body.dimensions, EncodeOptions())
        token_count = int(np.minimum(embeddings.token_counts, service.encoder.max_seq_length).sum())
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        envelope = to_json({"object": "list", "model": service.model_name, "usage": usage})
        use_base64 = body.encoding_format == "base64"

        def format_row(index: int) -> dict[str, Any]:
            vector = embeddings.vectors[index]
            values = base64.b64encode(vector.tobytes()) if use_base64 else vector.tolist()
            return {"object": "embedding", "index": index, "embedding": values}

        return embeddings.to_response(envelope[:-1] + b',"data":[', format_row, b"]}")

    @app.get("/v1/models", responses=errors)
    async def list_models() -> OpenAIModels:
        return OpenAIModels(data=[model])

    @app.get("/v1/models/{model_id:path}", responses=errors)
    async def get_model(model_id: str) -> OpenAIModel:
        if model_id != model.id:
            raise APIError(404, f"unknown model: the server has only {model.id}", parameter="model")
        return model
