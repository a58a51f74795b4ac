"""Problems in JSON schemas that llguidance would find only slowly, or in the middle of an answer."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

MAX_PROPERTIES = 5000  # in all; the time to compile an object grows with the square of its properties
MAX_OPTIONAL = 450  # in one object; each takes four of the 2,000 items that llguidance's parser allows at a place
MAX_DIVISOR = 100_000  # llguidance may try every remainder of a multipleOf, which can take for ever
_ONE = ("items", "additionalProperties")  # keywords whose value is a schema
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")  # keywords whose value is a list of schemas
Schema = dict[str, Any]


def find_problem(schemas: Sequence[Schema]) -> str | None:
    """Why the schemas of one request cannot be enforced. What is malformed in them is left for llguidance to name."""
    properties = 0
    for root in schemas:
        parts = _reachable(root)
        for part in parts:
            names = _get(part, "properties", dict).keys()
            if (properties := properties + len(names)) > MAX_PROPERTIES:
                return f"there are over {MAX_PROPERTIES} properties in all, which is the limit."
            if (optional := len(names - _required(part))) > MAX_OPTIONAL:
                return f"an object has {optional} optional properties, and the limit is {MAX_OPTIONAL}. Require some."
        if _divisor(parts) > MAX_DIVISOR:
            return f"multipleOf can be a power of ten, or have digits that make up to {MAX_DIVISOR} in all."
        if reference := _endless_reference(parts, root):
            return f"no value of {reference[:100]!r} ever ends. Make its recursion optional, or allow null there."
    return None


def _get(schema: Schema, key: str, kind: type) -> Any:
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()


def _required(schema: Schema) -> set[str]:
    return {name for name in _get(schema, "required", list) if isinstance(name, str)}


def _divisor(parts: list[Schema]) -> int:
    """The sum of the multipleOfs without their points or, where schemas are combined, their common multiple."""
    stated = {part["multipleOf"] for part in parts if type(part.get("multipleOf")) in (int, float)}
    digits = (format(Decimal(repr(abs(one))).normalize(), "f").replace(".", "").lstrip("0") for one in stated)
    divisors = [int(text[:20]) for text in digits if text.isdecimal() and text.rstrip("0") != "1"]
    combining, merged = {"$ref", "anyOf", "oneOf"}, {"multipleOf", "properties", "prefixItems", *_ONE}
    if any("allOf" in part or (part.keys() & combining and part.keys() & merged) for part in parts):
        return functools.reduce(lambda one, other: min(math.lcm(one, other), MAX_DIVISOR + 1), divisors, 1)
    return sum(divisors)


def reference_target(schema: Schema, root: Schema) -> Any:
    """What `$ref` points at, if it is a JSON pointer that leads somewhere."""
    start, *steps = unquote(_get(schema, "$ref", str)).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list) and step.isdecimal() and len(step) < 10 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _reachable(root: Schema) -> list[Schema]:
    """The root and all its subschemas, each once."""
    parts, seen = [root], {id(root)}
    for part in parts:  # the list grows as it is walked
        inner = [
            reference_target(part, root),
            *map(part.get, _ONE),
            *(one for key in _LISTS for one in _get(part, key, list)),
        ]
        for one in (*inner, *_get(part, "properties", dict).values(), *_get(part, "patternProperties", dict).values()):
            if isinstance(one, dict) and id(one) not in seen:
                seen.add(id(one))
                parts.append(one)
    return parts


def _needs(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """A value of `schema` takes a value of one schema from each of these lists."""
    every = [reference_target(schema, root), *_get(schema, "allOf", list)]
    if schema.get("type") in ("object", ["object"]):
        every += map(_get(schema, "properties", dict).get, _required(schema))
    if schema.get("type") in ("array", ["array"]):
        every += [*_get(schema, "prefixItems", list), schema.get("items")][: max(_get(schema, "minItems", int), 0)]
    yield from ([one] for one in every)
    yield from (_get(schema, key, list) for key in ("anyOf", "oneOf"))


def _endless_reference(parts: list[Schema], root: Schema) -> str | None:
    """Work upwards from the schemas that need no others. Those never reached have only infinite values."""
    unmet: dict[int, set[int]] = {id(part): set() for part in parts}
    needed_by: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for part in parts:
        for number, choices in enumerate(_needs(part, root)):
            if choices and all(isinstance(one, dict) for one in choices):
                unmet[id(part)].add(number)
                for one in choices:
                    needed_by[id(one)].append((id(part), number))
    finite = [key for key, needs in unmet.items() if not needs]
    for key in finite:  # the list grows as it is walked
        for user, number in needed_by[key]:
            if number in unmet[user]:
                unmet[user].remove(number)
                if not unmet[user]:
                    finite.append(user)
    return next((part["$ref"] for part in parts if unmet.get(id(reference_target(part, root)))), None)
