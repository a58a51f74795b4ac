"""OpenAI's embeddings, and reranking as Cohere and Jina have it."""

import base64
import secrets
from collections.abc import Sequence

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.client.generation import Usage
from llmc.runtime.frontend.events import Update, vectors_of
from llmc.runtime.frontend.pooling_requests import EmbeddingRequest, RerankRequest
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.api import Api
from llmc.runtime.server.protocol import Handler, Json, Protocol, WholeReply
from llmc.runtime.server.protocols.openai import error_object

MAX_TEXTS = 2048  # in one request
MAX_QUERY_CHARACTERS = 8 << 20  # times the documents, since it is read again with each


class PoolingReply(WholeReply):
    def __init__(self, api: Api, model: str | None, id_prefix: str) -> None:
        self.id, self._head = id_prefix + secrets.token_hex(12), api.client.head
        self._model = api.adapter_for(model) or api.model_name

    def error(self, error: RequestError) -> Json:
        return error_object(error)

    def _about(self, usage: Usage) -> Json:
        tokens = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        return {"id": self.id, "model": self._model, "usage": tokens}


class EmbeddingReply(PoolingReply):
    def __init__(self, api: Api, fields: EmbeddingRequest) -> None:
        super().__init__(api, fields.model, "embd-")
        self._dimensions, self._encoded = fields.dimensions, fields.encoding_format == "base64"

    def whole(self, updates: Sequence[Update], usage: Usage) -> Json:
        rows = self._head.embeddings(vectors_of(updates), self._dimensions).astype("<f4")
        values = (base64.b64encode(row.tobytes()).decode() if self._encoded else row.tolist() for row in rows)
        data = ({"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values))
        return {"object": "list", "data": data} | self._about(usage)


class RerankReply(PoolingReply):
    def __init__(self, api: Api, fields: RerankRequest, with_documents: bool) -> None:
        super().__init__(api, fields.model, "rerank-")
        wanted = with_documents if fields.return_documents is None else fields.return_documents
        self._documents, self._top = fields.documents if wanted else None, fields.top_n or None

    def whole(self, updates: Sequence[Update], usage: Usage) -> Json:
        scores, results = self._head.scores(vectors_of(updates)), []
        for index in np.argsort(-scores, kind="stable")[: self._top].tolist():
            document = {"document": {"text": self._documents[index]}} if self._documents else {}
            results.append({"index": index, "relevance_score": float(scores[index])} | document)
        return {"results": results, "meta": {"tokens": {"input_tokens": usage.prompt_tokens}}} | self._about(usage)


def _check_count(texts: Sequence[object], param: str) -> None:
    if len(texts) > MAX_TEXTS:
        raise RequestError(f"{param}: there are {len(texts)} texts, and the limit is {MAX_TEXTS}.", param)


async def _embeddings(api: Api, request: Request) -> Response:
    def read(body: Json) -> tuple[EmbeddingRequest, WholeReply]:
        api.client.check_task("embed")
        fields = parse_request(EmbeddingRequest, body)
        _check_count(fields.input, "input")
        return fields, EmbeddingReply(api, fields)

    return await api.pool(request, read)


def _reranking(with_documents: bool) -> Handler:
    async def handler(api: Api, request: Request) -> Response:
        def read(body: Json) -> tuple[RerankRequest, WholeReply]:
            api.client.check_task("rerank")
            fields = parse_request(RerankRequest, body)
            _check_count(fields.documents, "documents")
            if (repeated := len(fields.query) * len(fields.documents)) > MAX_QUERY_CHARACTERS:
                message = (
                    f"query: its length times the documents is {repeated}, and the limit is {MAX_QUERY_CHARACTERS}."
                )
                raise RequestError(f"{message} Shorten it, or send the documents in several requests.", "query")
            return fields, RerankReply(api, fields, with_documents)

        return await api.pool(request, read)

    return handler


POOLING = Protocol(
    routes={
        ("POST", "/v1/embeddings"): _embeddings,
        ("POST", "/rerank"): _reranking(with_documents=True),
        ("POST", "/v1/rerank"): _reranking(with_documents=True),
        ("POST", "/v2/rerank"): _reranking(with_documents=False),
    },
    error_object=error_object,
)
