"""What a function's schema says about each of its arguments, for the formats that write them one by one."""

import ast
import json
import warnings
from dataclasses import dataclass
from typing import Any

from llmc.runtime.frontend.parsers.calls import Schema
from llmc.runtime.grammar.schema_limits import reference_target
from llmc.runtime.messages.request import RequestError

TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ANY_TYPE = frozenset({*TYPE_NAMES.values(), "null"})
REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
MAX_ALTERNATIVES = 256  # that are looked at for one argument's type; references can lead in a circle


@dataclass(frozen=True)
class Property:
    name: str
    required: bool
    schema: Any
    root: Schema  # the whole function's
    types: frozenset[str]
    bare: bool  # it is any string, perhaps or null, or else one of `choices`
    choices: tuple[str, ...]

    def standalone(self) -> Schema:
        """Its schema, with whatever that refers to."""
        schema = self.schema if isinstance(self.schema, dict) else {"allOf": [self.schema]}
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        whole = json.dumps(schema | {"$defs": {"root": self.root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))

    def to_json(self, text: str, quoted: bool = False) -> str:
        """The value that a model means by `text`. It is a string unless it reads as another type that is allowed."""
        value = literal_value(text)
        kind = _type_of(value)
        allowed = quoted or "string" not in self.types or kind in self.types - {"string"}
        return json.dumps(
            value if allowed or (kind == "integer" and "number" in self.types) else text, ensure_ascii=False
        )


def literal_value(text: str) -> Any:
    """`text` as JSON or as Python, whose True and None some templates write. Failing both, the text itself."""
    for parse in (json.loads, _python_literal):
        try:
            value = parse(text.strip())
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        return value
    return text


def property_of(root: Schema, name: str) -> Property:
    holder = reference_target(root, root) if "$ref" in root else root
    holder = holder if isinstance(holder, dict) else {}
    listed, required = holder.get("properties"), holder.get("required")
    schema = listed[name] if isinstance(listed, dict) and name in listed else holder.get("additionalProperties", {})
    leaves = _alternatives(schema, root)
    types = frozenset().union(*map(_types, leaves)) or ANY_TYPE
    keywords = {key for leaf in leaves for key in leaf} - REMARKS - {"type"}
    choices = tuple(_values(leaves[0])) if len(leaves) == 1 and types == {"string"} else ()
    plain = keywords <= {"enum", "const"} if choices else not keywords
    bare = plain and types - {"null"} == {"string"} and all(isinstance(choice, str) for choice in choices)
    return Property(name, isinstance(required, list) and name in required, schema, root, types, bare, choices)


def properties_of(root: Schema) -> list[Property] | None:
    """In the order to write them, or None if any will do. Raises RequestError if they cannot be written one by one."""
    holder = reference_target(root, root) if "$ref" in root else root
    known = REMARKS | {"type", "properties", "required", "additionalProperties"}
    if not isinstance(holder, dict) or (others := holder.keys() - known):
        what = min(others) if isinstance(holder, dict) else "$ref"
        raise RequestError(f"tools: this model's calls cannot be held to {what} at the top of a schema.", "tools")
    listed, required = holder.get("properties", {}), holder.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise RequestError("tools: a schema's properties should be an object, and required a list of names.", "tools")
    names = dict.fromkeys([*listed, *required])
    if not names and holder.get("additionalProperties", True) in (True, {}):
        return None
    return [property_of(root, name) for name in names]


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that it stands for, through references and unions. Rules that lie beside those are kept."""
    leaves: list[Schema] = []
    waiting = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not waiting:
            return leaves
        one = waiting.pop()
        one = one if isinstance(one, dict) else {}
        link = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in one), None)
        inner = [reference_target(one, root)] if link == "$ref" else one.get(link or "")
        if isinstance(inner, list) and link and (link != "allOf" or len(inner) == 1):
            beside = {key: value for key, value in one.items() if key != link and key not in REMARKS}
            waiting += [(part if isinstance(part, dict) else {}) | beside for part in inner[:MAX_ALTERNATIVES]]
        else:
            leaves.append(one)
    return [{}]


def _values(leaf: Schema) -> list[Any]:
    return [leaf["const"]] if "const" in leaf else leaf["enum"] if isinstance(leaf.get("enum"), list) else []


def _types(leaf: Schema) -> frozenset[str]:
    stated = leaf.get("type")
    if isinstance(stated, str | list):
        return frozenset(map(str, stated if isinstance(stated, list) else [stated]))
    return frozenset(map(_type_of, _values(leaf))) or ANY_TYPE


def _type_of(value: Any) -> str:
    return "null" if value is None else TYPE_NAMES.get(type(value), "other")


def _python_literal(text: str) -> Any:
    if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # about unknown escapes
        return ast.literal_eval(text)
