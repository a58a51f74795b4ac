"""Random answers, and the way from one to its tokens and back."""

import json
import re

from llmc.config import ModelConfig
from llmc.runtime.client.outputs import Output, fill_outputs
from llmc.runtime.frontend.events import Update
from llmc.runtime.frontend.processor import InputProcessor
from llmc.runtime.frontend.requests import ChatRequest
from llmc.runtime.frontend.validation import parse_request
from tests.runtime import scripted

QUESTION = {"role": "user", "content": "Well?"}
WORDS = [
    "sea",
    "Zürich",
    "\N{GIRAFFE FACE}",
    " ",
    "\n",
    "\n\n",
    "<",
    ">",
    "</",
    "[",
    "]",
    "{",
    "}",
    '"',
    "\\",
    ",",
    ":",
]
WORDS += ["7", "true", "None", "<tool", "<think", "[TOOL", "functools", "<|", "to=", '{"name": "look"}', "'", ";"]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/place"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"place": {"type": "object"}}}
NAMES = ["look", "look.up", "mcp__files-2"]
TOOLS = [{"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}} for name in NAMES]


def words(choose):
    return "".join(choose.choices(WORDS, k=choose.randrange(6)))


def random_call(choose):
    values = {
        "text": words(choose),
        "count": choose.randrange(-5, 999),
        "ratio": choose.choice([0.5, -2, 1e-9]),
        "flag": choose.random() < 0.5,
        "tags": [words(choose) for _ in range(choose.randrange(3))],
        "place": {"name": words(choose), "at": [1, {"open": True}]},
        "limit": choose.choice([None, 3]),
    }
    return choose.choice(NAMES), dict(choose.sample(sorted(values.items()), choose.randrange(5)))


def random_answer(choose, *, reasons, text_with_calls=True, parallel=True):
    """(reasoning, text, calls). Whitespace next to a marker is not part of a text, so none starts or ends with any."""
    calls = [random_call(choose) for _ in range(choose.randrange(4 if parallel else 2))]
    has_text = not calls or (text_with_calls and choose.random() < 0.5)
    reasoning = f"Hm{words(choose)}." if reasons and choose.random() < 0.7 else ""
    return reasoning, f"So{words(choose)}." * has_text, calls


def as_message(reasoning, text, calls):
    made = [
        {"id": f"call_{at:024}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning": reasoning or None, "tool_calls": made}


class Model:
    def __init__(self, folder, settings=None):
        self.processor = InputProcessor(folder, ModelConfig.load(folder), settings)
        self.tokenizer = self.processor.tokenizer
        self.template = (folder / "chat_template.jinja").read_text()

    def prepare(self, *messages, **fields):
        request = parse_request(ChatRequest, {"messages": [*messages] or [QUESTION], **fields})
        return self.processor.prepare(request.to_prompt(), scripted.LIMITS._replace(context_window_size=30_000))

    def prompt(self, *messages, **fields):
        return self.tokenizer.decode(self.prepare(*messages, **fields).engine_requests[0].prompt)

    def written(self, answer):
        """What the model generates for an answer, going by how its template writes that."""
        prompt = self.prompt(tools=TOOLS)
        whole = self.prompt(QUESTION, as_message(*answer), tools=TOOLS, add_generation_prompt=False)
        assert whole.startswith(prompt)
        return whole[len(prompt) :].removesuffix("<|im_end|>\n")

    def cut(self, text, choose):
        """Tokens that spell the text, with borders at random places, though none inside a control token."""
        tokens = []
        for at, part in enumerate(re.split(f"({self.tokenizer.control_pattern.pattern})", text)):
            while part:
                length = len(part) if at % 2 else choose.randint(1, 12)
                tokens += self.tokenizer.encode(part[:length], add_special_tokens=False)
                part = part[length:]
        return tokens

    def parse(self, prepared, tokens, reason="stop"):
        detokenizer, output = prepared.new_detokenizer(), Output(0, 0)
        events = [event for token in tokens for event in detokenizer.feed(token)]
        fill_outputs([output], [Update(0, [*events, *detokenizer.finish(reason)])])
        return output


def as_answer(output):
    return output.reasoning, output.text, [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
