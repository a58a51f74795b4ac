"""The fields of requests to embed and to rerank, for the HTTP routes and `llmc.LLM` alike."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt

from llmc.runtime.frontend.validation import Fields

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


def _batch(value: Any) -> Any:
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


def _text_of(document: Any) -> Any:
    if isinstance(document, dict) and (others := document.keys() - {"text", "id"}):
        raise ValueError(f"only the `text` of a document is ranked, and this one has {min(others)[:64]!r}")
    return document.get("text") if isinstance(document, dict) else document


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("give a number of tokens, or -1 for as many as fit")
    return count


class PoolingRequest(Fields):
    model: str | None = None
    prompt_name: str | None = None  # one of the checkpoint's prompts
    truncate: StrictBool = False  # as text-embeddings-inference has it
    truncation: StrictBool = False  # as Jina and Voyage have it
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1), AfterValidator(_not_zero)] | None = None  # vLLM's

    def most_tokens(self, longest: int) -> tuple[int, bool]:
        """Of one input, and whether a longer one is to be cut."""
        asked = self.truncate_prompt_tokens
        return min(asked, longest) if asked and asked > 0 else longest, bool(asked or self.truncate or self.truncation)


class EmbeddingRequest(PoolingRequest):
    input: Annotated[list[str | TokenIds], Field(min_length=1, fail_fast=True), BeforeValidator(_batch)]
    dimensions: Annotated[StrictInt, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: Literal[True] = True  # false is refused, rather than ignored
    input_type: Literal["query", "document"] | None = None  # picks the prompt for that

    @property
    def characters(self) -> int:
        """A measure of the work of tokenizing it."""
        return sum(map(len, self.input))


class RerankRequest(PoolingRequest):
    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(min_length=1, fail_fast=True)
    top_n: Annotated[StrictInt, Field(ge=0)] = 0  # 0 is all
    return_documents: StrictBool | None = None
    max_tokens_per_doc: Annotated[StrictInt, Field(ge=1)] | None = None  # Cohere's way to ask for truncation
    max_chunks_per_doc: Literal[1] = 1
    rank_fields: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)

    @property
    def characters(self) -> int:
        return sum(len(self.query) + len(text) for text in self.documents)

    def most_tokens(self, longest: int) -> tuple[int, bool]:
        most, cut = super().most_tokens(longest)
        return most, cut or self.max_tokens_per_doc is not None


TextsRequest = EmbeddingRequest | RerankRequest
