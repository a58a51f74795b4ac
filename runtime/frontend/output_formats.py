"""The request fields that hold an answer to a schema, a pattern, a choice or a grammar."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from llmc.runtime.frontend.prompt import ANY_OBJECT, Lark, OutputFormat
from llmc.runtime.frontend.validation import MAX_SCHEMA_BYTES, Fields, Schema

MAX_CHOICES = 5000


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and len(value) > 4 * MAX_SCHEMA_BYTES:  # indentation does not count against the limit
        raise ValueError(f"the schema has {len(value)} characters, and the limit is {MAX_SCHEMA_BYTES}")
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON schema, or a string that holds one") from None


SchemaOrText = Annotated[Schema, BeforeValidator(_parsed)]
Source = Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_BYTES)]
Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
SCHEMA_KEYWORDS = ("properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")


class NamedSchema(Fields):
    schema_: Schema = Field(ANY_OBJECT, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _check_nesting(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("schema") is None and value.keys() & SCHEMA_KEYWORDS:
            raise ValueError('the schema belongs one level down, as in {"name": "answer", "schema": {...}}')
        return value


class ResponseFormat(Fields):
    """OpenAI's. MLC-LLM's has `schema` beside the type json_object, and the Responses API beside json_schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: SchemaOrText | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and not self.json_schema and self.schema_ is None:
            raise ValueError("the type json_schema needs the field json_schema, or schema")
        return self

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return ANY_OBJECT if self.schema_ is None else self.schema_


class StructuredOutputs(Fields):
    """vLLM's. Its other keys change the answer in ways that llmc does not offer, so they are refused."""

    model_config = ConfigDict(extra="forbid")

    json_: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None
    disable_fallback: bool = False  # there is one back end
    disable_any_whitespace: bool = False  # JSON is always one line
    disable_additional_properties: Literal[False] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(one is not None for one in given) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def output_format(self) -> OutputFormat:
        if self.regex:
            return from_regex(self.regex)
        if self.choice:
            return from_choices(self.choice)
        if self.grammar:
            return from_grammar(self.grammar)
        return ANY_OBJECT if self.json_ is None else self.json_


def from_regex(pattern: str) -> Lark:
    from llguidance import regex_to_lark

    return Lark(f"start: /{regex_to_lark(pattern, 'd')}/")  # \d is 0 to 9, and not every script's digits


def from_choices(choices: list[str]) -> Lark:
    """One terminal, since the lexer would not go back from the start of a long choice to a short one."""
    return Lark("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices)))


def from_grammar(source: str) -> Lark:
    """Lark, or llama.cpp's GBNF. Raises ValueError."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return Lark(any_to_lark(source))
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(f"the grammar is neither Lark nor GBNF: {str(error).partition(chr(10))[0][:300]}") from None
