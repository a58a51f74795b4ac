"""Request bodies, drawn from the JSON schemas of the server's own request classes."""

import functools
import json

from tests import tiny
from tests.fuzz.damage import NUMBERS, TEXTS

WORDS = ["Hello", " the sea", "f", "call_1", '{"a": 1}', *[text for text in TEXTS if text != "\ud800"][:-1]]
PATTERNS = ["[0-9]{4}", "a|b", "(a*)*b", ".*", r"\p{L}+", "a{1000}{1000}", "(?=a)", "[^\\s\\S]", "^$", "é\\b"]
GRAMMARS = ['root ::= "a" | "b" root', "root ::= root", 'start: "a"* B\nB: /b+/', "start: start", "start: <|im_end|>"]
GRAMMARS += ["start: <[0-600]>", 'start: %json {"type": "integer"}', 'root ::= ""', "start: @other", "%llguidance {}"]
IMAGE = "data:image/png;base64,AAAA"


def some_schema(draw, depth=0):
    """A JSON schema, as a tool's parameters or as the format of an answer."""

    def inner():
        return some_schema(draw, depth + 1)

    def number():
        return draw.choice(NUMBERS)

    def an_object():
        properties = {draw.choice(WORDS): inner() for _ in range(draw.randrange(4))}
        required = [name for name in properties if draw.random() < 0.5]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    leaves = [
        lambda: {"type": draw.choice(["string", "integer", "number", "boolean", "null", ["string", "null"]])},
        lambda: {"enum": draw.sample([*WORDS, 1, None, [], {}], 3)},
        lambda: {"const": draw.choice(WORDS)},
        lambda: {"type": "string", "pattern": draw.choice(PATTERNS)},
        lambda: {"type": "string", draw.choice(["minLength", "maxLength"]): number()},
        lambda: {"type": "string", "format": draw.choice(["date", "uuid", "other"])},
        lambda: {"type": draw.choice(["integer", "number"]), draw.choice(["minimum", "multipleOf"]): number()},
        lambda: {"$ref": draw.choice(["#", "#/$defs/a", "#/properties/f", "#/required/0"])},
        dict,
    ]
    branches = [
        an_object,
        lambda: an_object() | {"$defs": {"a": inner()}},
        lambda: {"type": "array", "items": inner(), draw.choice(["minItems", "maxItems"]): number()},
        lambda: {draw.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]},
    ]
    return draw.choice(branches[:2] * 3 + branches if not depth else leaves + branches * (depth < 3))()


def _chat_content(draw):
    parts = [{"type": "text", "text": draw.choice(WORDS)}] * 9 + [{"type": "image_url", "image_url": {"url": IMAGE}}]
    return draw.choice([draw.choice(WORDS), draw.sample(parts, 2)])


def _prompt(draw):
    texts = [draw.choice(WORDS), [draw.randrange(512) for _ in range(draw.choice([1, 3, 40]))]]
    return draw.choice([*texts, texts])


def _one_of(*values):
    return lambda draw: draw.choice(values)


# For the fields of which a schema says too little: by name, or by class and name.
HINTS = {
    **dict.fromkeys(("parameters", "input_schema", "schema", "json", "guided_json"), some_schema),
    **dict.fromkeys(("regex", "guided_regex"), _one_of(*PATTERNS)),
    **dict.fromkeys(("grammar", "guided_grammar"), _one_of(*GRAMMARS)),
    **dict.fromkeys(("name", "namespace"), _one_of("f", "f", "g", "a.b/c")),
    **dict.fromkeys(("id", "call_id", "tool_call_id", "tool_use_id"), _one_of("call_1", "call_1", "", "2")),
    **dict.fromkeys(("model", "lora_name"), _one_of("tuned", "tuned", "tiny", "", "é")),
    "lora_path": _one_of(*["adapter"] * 9, "missing"),
    "prompt": _prompt,
    "prompt_name": _one_of("query", "f", "judge", None, None),
    **dict.fromkeys(("truncate_prompt_tokens", "max_tokens_per_doc", "dimensions"), _one_of(-1, 1, 2, 5, 40, 41, 300)),
    "query": _one_of(*WORDS, tiny.TEXT * 2),
    "arguments": lambda draw: draw.choice([json.dumps(some_schema(draw)), *WORDS]),
    "logit_bias": lambda draw: {str(draw.randrange(512)): draw.choice([-100, 100, 1]) for _ in range(3)},
    "chat_template_kwargs": _one_of({"enable_thinking": False}, {"enable_thinking": True}, {"messages": 1}, {"a": []}),
    "Message.content": _chat_content,
    "Part.type": _one_of(*["input_text", "output_text"] * 9, "refusal", "input_image"),
    "Part.image_url": _one_of(*[None] * 19, IMAGE),
    "Item.type": _one_of(
        *["message"] * 4, "reasoning", "function_call", "function_call_output", "custom_tool_call", "web_search_call"
    ),
    "ToolEntry.type": _one_of("custom", "custom", "function", "namespace", "web_search"),
    "ContentBlock.type": _one_of(*["text"] * 9, "thinking", "tool_use", "tool_result", "document", "redacted_thinking"),
    "Source.type": _one_of("text", "base64"),
}


@functools.cache
def _schema_of(kind):
    return kind.model_json_schema()


def some_body(draw, kind):
    """Most fit the schema, though the rules between fields refuse many of those."""
    root = _schema_of(kind)

    def value(schema, depth):
        if "$ref" in schema:
            return value(root["$defs"][schema["$ref"].rpartition("/")[2]], depth)
        if "anyOf" in schema:
            return value(draw.choice([one for one in schema["anyOf"] if one.get("type") != "null"]), depth)
        if "enum" in schema or "const" in schema:
            return draw.choice(schema.get("enum") or [schema["const"]])
        match schema.get("type"):
            case "object" if "properties" in schema:
                return record(schema, depth)
            case "object":
                values = schema.get("additionalProperties")
                return {draw.choice(WORDS): value(values if isinstance(values, dict) else {}, depth + 1)}
            case "array":
                count = draw.choice([1, 1, 1, 2, 3, 0]) if depth < 4 else 0
                return [value(schema["items"], depth) for _ in range(max(count, schema.get("minItems", 0)))]
            case "integer" | "number" as kind:
                least, most = schema.get("minimum", 0), schema.get("maximum", 511)
                usual = draw.randint(least, min(most, least + 4)) if kind == "integer" else draw.uniform(least, most)
                return draw.choice([*[usual] * 8, least, most])
            case "boolean":
                return draw.random() < 0.5
        return draw.choice(WORDS)

    def record(schema, depth):
        properties, fields = schema["properties"], {}
        share = 4 / len(properties) if len(properties) > 12 else 0.3 if "regex" in properties else 0.8
        for name, inner in properties.items():
            main = not depth and name in ("input", "tools", "stream", "prompt", "messages") and draw.random() < 0.6
            if main or name in schema.get("required", ()) or draw.random() < share:
                hint = HINTS.get(f"{schema['title']}.{name}") or HINTS.get(name)
                fields[name] = hint(draw) if hint else value(inner, depth + 1)
        return fields

    return value(root, 0)
