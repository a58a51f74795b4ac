"""How fields from a client are validated, and how a bad one becomes a RequestError that names it."""

import json
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BaseModel, Field, StrictInt, model_validator

from llmc.runtime.messages.request import RequestError

MAX_SCHEMA_BYTES = 256 * 1024
MAX_FIELDS = 1024  # of one object, known or not


def _check_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


Schema = Annotated[dict[str, Any], pydantic.AfterValidator(_check_schema_size)]
Count = Annotated[StrictInt, Field(ge=0)]


def at_most(keys: int) -> pydantic.BeforeValidator:
    """For a dict. `max_length` is checked only after an error has been made for each bad entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > keys:
            raise ValueError(f"should have at most {keys} keys, not {len(value)}")
        return value

    return pydantic.BeforeValidator(check)


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_FIELDS:
            raise ValueError(f"should have at most {MAX_FIELDS} fields, not {len(value)}")
        return {key: item for key, item in value.items() if item is not None}


Request = TypeVar("Request", bound=Fields)


def parse_request(kind: type[Request], value: Any) -> Request:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = [str(step)[:64] for step in first["loc"] if "[" not in str(step)]  # but union members' names
        message = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{'.'.join(place) or 'The request'}: {message}.", place[0] if place else None) from None
