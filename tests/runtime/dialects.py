"""A chat template for each family's way of writing calls and reasoning, with the restrictions that the family has.

All end their turns as ChatML does, so that the tiny tokenizer serves. None is built from llmc's parsers.
"""

import json
import shutil
from typing import NamedTuple

from tests import tiny

LISTED = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OPENED = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<think>\n{% endif %}"
ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
NO_SYSTEM = "{% if 'system' in messages | map(attribute='role') %}{{ raise_exception('no system role') }}{% endif %}"
SYSTEM_FIRST = "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('too late') }}{% endif %}"
ALTERNATE = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}
{% endfor %}"""
SHORT_IDS = """{% for m in messages %}
{% for id in m.tool_calls | default([]) | map(attribute='id') | list + [m.tool_call_id | default('123456789')] %}
{% if id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
{% endfor %}{% endfor %}"""
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' * (not loop.last) }}{% endfor %}}
{%- elif v is iterable %}[{% for item in v %}{{ value(item) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"""
BEGIN, ONE, SEP, ONE_END, END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def template(answer="{{ m.content }}", before=LISTED, after_prompt="", others="{{ m.content }}"):
    return (
        before
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}"
        + others
        + "{% endif %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + after_prompt
        + "{% endif %}"
    )


def each_call(body, opening="", between="", closing=""):
    """In `body`, f is the function."""
    opening, between, closing = (json.dumps(text, ensure_ascii=False) for text in (opening, between, closing))
    return (
        f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{{{{ {opening} if loop.first else {between} }}}}"
        f"{body}{{{{ {closing} if loop.last }}}}{{% endfor %}}"
    )


class Dialect(NamedTuple):
    template: str
    tokens: tuple[str, ...]  # the markers that the family's tokenizer has as tokens
    parsers: tuple[str, str]  # of calls, and of reasoning
    text_with_calls: bool = True
    parallel: bool = True


TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
CONTENT = "{{ m.content }}"
DIALECTS = {
    "hermes": Dialect(
        template(
            THINK + CONTENT + each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n", "\n"), LISTED, SWITCH
        ),
        TAGS,
        ("hermes", "think"),
    ),
    "qwen3_xml": Dialect(
        template(
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
            + each_call(
                "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
                "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
                "</function>\n</tool_call>",
                "\n\n",
                "\n",
            ),
            SYSTEM_FIRST + LISTED,
            OPENED,
        ),
        TAGS,
        ("qwen3_xml", "think"),
    ),
    "glm": Dialect(
        template(
            "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
            + each_call(
                "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
                "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
            ),
            after_prompt="{{ '</think>' if enable_thinking is false else '<think>' }}",
        ),
        (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ("glm", "think"),
    ),
    "gemma4": Dialect(
        template(
            "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}"
            + each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
            GEMMA_VALUE + LISTED,
        ),
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        ("gemma4", "gemma4"),
    ),
    "harmony": Dialect(
        template(
            ONE_CALL
            + "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
            + "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
            + each_call(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}")
            + "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
            "Level {{ reasoning_effort }}\n{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
            "{% endfor %}",
        ),
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        ("harmony", "harmony"),
        text_with_calls=False,
        parallel=False,
    ),
    "llama3": Dialect(
        template(
            ONE_CALL
            + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
            + "{{ m.content if not m.tool_calls }}",
            others="{{ 'ipython: ' if m.role == 'tool' }}{{ m.content }}",
        ),
        ("<|python_tag|>",),
        ("llama3", "none"),
        text_with_calls=False,
        parallel=False,
    ),
    "mistral": Dialect(
        template(
            CONTENT + each_call("{{ dict(f, id=call.id) | tojson }}", "[TOOL_CALLS][", ", ", "]"),
            SYSTEM_FIRST + ALTERNATE + SHORT_IDS + LISTED,
        ),
        ("[TOOL_CALLS]",),
        ("mistral", "none"),
    ),
    "ministral": Dialect(
        template(
            "{% if not m.content and not m.tool_calls %}{{ raise_exception('an empty answer') }}{% endif %}"
            "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
            "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
            "{% endfor %}{% endif %}" + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
            SYSTEM_FIRST + ALTERNATE + LISTED,
        ),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        ("ministral", "mistral"),
    ),
    "deepseek": Dialect(
        template(
            THINK
            + CONTENT
            + each_call(ONE + "{{ f.name }}" + SEP + "{{ f.arguments | tojson }}" + ONE_END, BEGIN, "", END),
            before="",
        ),
        ("<think>", "</think>", BEGIN, ONE, SEP, ONE_END, END),
        ("deepseek", "think"),
    ),
    "granite": Dialect(
        template(
            "{% if m.reasoning %}<think>{{ m.reasoning }}</think><response>{% endif %}{{ m.content }}"
            + each_call("{{ f | tojson }}", "<|tool_call|>[", ", ", "]")
            + "{{ '</response>' if m.reasoning }}"
        ),
        ("<|tool_call|>",),
        ("granite", "granite"),
    ),
    "phi4": Dialect(
        template(
            CONTENT + each_call("{{ f | tojson }}", "functools[", ", ", "]"),
            before="",
            others="{{ m.content }}{% if m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}",
        ),
        (),
        ("phi4", "none"),
    ),
}


def model_with(text_model, folder, chat_template, tokens=(), model_type="new_family"):
    """A copy of the scripted engine's model. The last merges give up their ids to `tokens`, which are special."""
    shutil.copytree(text_model, folder)
    (folder / "chat_template.jinja").write_text(chat_template)
    tiny.edit_json(folder / "llmc-config.json", model_type=model_type)
    tokenizer, first = json.loads((folder / "tokenizer.json").read_text()), 512 - len(tokens)
    model = tokenizer["model"]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < first}
    model["merges"] = model["merges"][: len(model["merges"]) - len(tokens)]
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [like | {"id": first + at, "content": text} for at, text in enumerate(tokens)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
