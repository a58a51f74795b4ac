"""Conversations that a chat template cannot write as they are, and those that it can."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from llmc.compiler.gen_config.config import gen_config
from llmc.errors import LlmcError
from llmc.runtime.frontend.chat_settings import ChatSettings
from llmc.runtime.messages.request import RequestError
from tests import tiny
from tests.runtime import scripted
from tests.runtime.dialects import ALTERNATE, DIALECTS, LISTED, NO_SYSTEM, SYSTEM_FIRST, model_with, template
from tests.runtime.frontend.parsers.round_trip import QUESTION, TOOLS, Model, as_message

CALL = as_message("", "", [("look", {"count": 1})])
RESULT = {"role": "tool", "tool_call_id": CALL["tool_calls"][0]["id"], "content": "RESULT"}


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def model(text_model, tmp_path):
    return lambda source, **settings: Model(
        model_with(text_model, tmp_path / "model", source), ChatSettings(**settings)
    )


def test_a_template_that_reads_tools_from_a_message_gets_them_there(model):
    prompt = model(DIALECTS["phi4"].template).prompt(tools=TOOLS)
    assert f"<|tool|>{json.dumps([tool['function'] for tool in TOOLS])}<|/tool|>" in prompt


def test_one_that_wants_them_there_in_another_form_gets_them_as_text(model):
    source = template(others="{% for tool in m.tools %}{{ tool.function.name }}{% endfor %}{{ m.content }}")
    assert json.dumps(TOOLS[0]) in model(source).prompt(tools=TOOLS)


def test_with_no_system_role_the_tools_and_the_rules_open_the_first_user_turn(model):
    prompt = model(template(before=NO_SYSTEM)).prompt(say("system", "RULES"), QUESTION, tools=TOOLS)
    first = prompt.partition("<|im_end|>")[0]
    assert first.startswith("<|im_start|>user\nRULES\n\n") and json.dumps(TOOLS[0]) in first and first.endswith("Well?")


def test_where_roles_must_alternate_a_result_and_a_question_are_one_turn(model):
    prompt = model(template(before=ALTERNATE)).prompt(QUESTION, CALL, RESULT, say("user", "AGAIN"), tools=TOOLS)
    assert "<|im_start|>user\n<tool_response>\nRESULT\n</tool_response>\n\nAGAIN<|im_end|>" in prompt


def test_a_template_that_drops_past_calls_gets_them_as_text(model):
    prompt = model(template(before=LISTED)).prompt(QUESTION, CALL, RESULT, tools=TOOLS)
    assert '<tool_call>\n{"name": "look", "arguments": {"count": 1}}\n</tool_call><|im_end|>' in prompt


def test_such_calls_follow_the_reasoning_that_led_to_them(model):
    thinking = model(template(before=LISTED) + "{# <think> #}")
    prompt = thinking.prompt(QUESTION, CALL | {"reasoning": "Hm."}, RESULT, tools=TOOLS)
    assert "assistant\n<think>\nHm.\n</think>\n<tool_call>" in prompt


def test_a_result_is_marked_where_it_would_pass_for_the_users_words(model):
    source = template().replace("{{ m.role }}", "{{ m.role | replace('tool', 'user') }}")
    prompt = model(source).prompt(QUESTION, CALL, RESULT, tools=TOOLS)
    assert "<|im_start|>user\n<tool_response>\nRESULT\n</tool_response><|im_end|>" in prompt


def test_a_late_system_message_keeps_its_place_so_that_the_prefix_does(model):
    model, turns = model(template(before=SYSTEM_FIRST)), [say("system", "RULES"), QUESTION, say("assistant", "Yes.")]
    earlier, later = model.prompt(*turns, add_generation_prompt=False), model.prompt(*turns, say("system", "NOTE"))
    assert later == earlier + "<|im_start|>user\nNOTE<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_under_either_key(model, key):
    prompt = model(DIALECTS["hermes"].template).prompt(QUESTION, say("assistant", "Yes.") | {key: "Hm."}, QUESTION)
    assert "<think>\nHm.\n</think>\n\nYes." in prompt


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_continuing_a_message_gives_transformers_prompt(model, text_model, content):
    source, turns = template(content), [QUESTION, say("assistant", "Well? Well? It is ")]
    model = model(source)
    reference = PreTrainedTokenizerFast(tokenizer_file=str(text_model / "tokenizer.json"), chat_template=source)
    for fields in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        assert model.prompt(*turns, **fields) == reference.apply_chat_template(turns, tokenize=False, **fields)
    with pytest.raises(RequestError, match="together with add_generation_prompt"):
        model.prompt(*turns, continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("saved", ["as a list", "as files"])
def test_the_template_named_tool_use_renders_requests_with_tools(tmp_path, saved):
    named = {"default": "\n" + tiny.CHAT_TEMPLATE + "\n", "tool_use": "TOOLS " + template() + "\n  "}
    scripted.text_model(tmp_path)
    checkpoint = tmp_path / "checkpoint"
    listed = [{"name": name, "template": text} for name, text in named.items()]
    tiny.edit_json(checkpoint / "tokenizer_config.json", chat_template=listed)
    reference = PreTrainedTokenizerFast.from_pretrained(checkpoint)
    if saved == "as files":
        reference.save_pretrained(checkpoint)
    gen_config(str(checkpoint), tmp_path / "model", "q0f32")
    for tools in (None, TOOLS):
        want = reference.apply_chat_template([QUESTION], tools=tools, add_generation_prompt=True, tokenize=False)
        assert Model(tmp_path / "model").prompt(tools=tools) == want and want.startswith("TOOLS") == bool(tools)


def test_flags_override_the_template_and_the_parsers(model, tmp_path):
    (tmp_path / "other.jinja").write_text("OTHER" + tiny.CHAT_TEMPLATE)
    model = model("", chat_template=str(tmp_path / "other.jinja"), tool_call_parser="glm", reasoning_parser="mistral")
    prompt = model.prompt(QUESTION, CALL, RESULT, tools=TOOLS)
    assert prompt.startswith("OTHER") and "<tool_call>look<arg_key>count</arg_key>" in prompt
    tokens = model.tokenizer.encode("[THINK]Hm.[/THINK]<tool_call>look</tool_call>", add_special_tokens=False)
    output = model.parse(model.prepare(tools=TOOLS), tokens)
    assert (output.reasoning, output.text, output.tool_calls[0].name) == ("Hm.", "", "look")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tool_call_parser": "hermit"}, "no tool-call parser 'hermit'. Choose from auto, deepseek"),
        ({"reasoning_parser": "hermes"}, "no reasoning parser 'hermes'"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
    ],
)
def test_bad_settings_are_refused_before_anything_loads(settings, words):
    with pytest.raises(LlmcError, match=words):
        ChatSettings(**settings)


def test_a_greeting_may_come_first_where_the_user_must(model):
    first = "{% if messages[0].role != 'user' %}{{ raise_exception('the user begins') }}{% endif %}"
    prompt = model(first + template()).prompt(say("assistant", "WELCOME"), say("user", "THANKS"))
    assert prompt.index("WELCOME") < prompt.index("THANKS")


def test_a_numeric_default_reaches_a_template_that_adds_it_to_a_string(model):
    defaults = "{% for t in tools or [] %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    defaults += "{% if p.enum %}{{ ' default: ' + p.default }}{% endif %}{% endfor %}{% endfor %}"
    parameters = {"type": "object", "properties": {"n": {"enum": [1, 2], "default": 2}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert "f default: 2" in model(defaults + template()).prompt(tools=tools)
