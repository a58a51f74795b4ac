"""Reasoning on the chat route, on the scripted engine."""

import json

import pytest

from llmc.runtime.frontend.chat_settings import ChatSettings
from tests.runtime.dialects import DIALECTS, model_with
from tests.runtime.server.scripted_server import ScriptedServer

CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "f"}}]
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}


def answer(server, *pieces, **fields):
    """Reasoning, content, the count of calls and the finish reason, which must be the same streamed and whole."""
    fields["seed"] = server.reciting(*pieces)
    choice, chunks = server.chat(**fields).choices[0], [one.choices[0] for one in server.chat(stream=True, **fields)]
    found = []
    for parts, reason in (
        ([choice.message], choice.finish_reason),
        ([c.delta for c in chunks], chunks[-1].finish_reason),
    ):
        new, old, text = (
            "".join(getattr(part, key, "") or "" for part in parts)
            for key in ("reasoning", "reasoning_content", "content")
        )
        assert new == old
        found.append((new, text, sum(bool(call.id) for part in parts for call in part.tool_calls or ()), reason))
    assert found[0] == found[1]
    return found[0]


@pytest.fixture(scope="module")
def opened(text_model, tmp_path_factory):
    """Its prompts end in <think>, and its tokenizer spells the tags out."""
    folder = model_with(text_model, tmp_path_factory.mktemp("opened") / "model", DIALECTS["qwen3_xml"].template)
    with ScriptedServer(folder) as server:
        yield server


def test_reasoning_is_apart_and_counted(thinker):
    pieces = "<think>\nHm.\n</think>", "\n\nYes."
    assert answer(thinker, *pieces) == ("Hm.", "Yes.", 0, "stop")
    usage = thinker.chat(seed=thinker.reciting(*pieces)).usage
    assert (
        usage.completion_tokens_details.reasoning_tokens == len(thinker.tokenize(pieces[0])) < usage.completion_tokens
    )
    assert answer(thinker, " No <think>tag</think>.") == ("", " No <think>tag</think>.", 0, "stop")


def test_nothing_inside_reasoning_is_a_call(thinker):
    assert answer(thinker, f"<think>{CALL}</think>No.", tools=TOOLS) == (CALL, "No.", 0, "stop")
    assert answer(thinker, f"<think>{CALL}</think>\n{CALL}", tools=TOOLS) == (CALL, "", 1, "tool_calls")


def test_strict_tools_let_the_model_end_its_turn_while_thinking(thinker, opened):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    assert answer(thinker, "<think>Hm.", tools=strict) == answer(opened, "Hm.", tools=strict) == ("Hm.", "", 0, "stop")


def test_an_answer_cut_while_thinking_is_all_reasoning(opened):
    assert answer(opened, "a", "b", "c", "</think>Yes.", max_tokens=3) == ("abc", "", 0, "length")


def test_a_schema_binds_the_content_with_thinking_on_and_off(opened):
    assert answer(opened, "Hm.</think>\n\nNo JSON.", response_format=FORMAT) == ("Hm.", '{"a": 1}', 0, "stop")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert answer(opened, "Hm.</think>", response_format=FORMAT, **off) == ("", '{"a": 1}', 0, "stop")


def test_a_budget_or_an_effort_ends_the_reasoning(opened):
    assert answer(opened, *"abcdef", thinking_token_budget=3, guided_choice=["Yes"]) == ("abc", "Yes", 0, "stop")
    assert answer(opened, *"ab", "</think>cdefgh", thinking_token_budget=9) == ("ab", "cdefgh", 0, "stop")
    seed = opened.rig(script=opened.tokenize("a") * 400)
    assert opened.chat(seed=seed, reasoning_effort="minimal", max_tokens=300).choices[0].message.reasoning == "a" * 256


def test_an_effort_is_the_templates_own_level_where_it_has_levels(text_model, tmp_path):
    with ScriptedServer(model_with(text_model, tmp_path / "model", DIALECTS["harmony"].template)) as server:
        for effort, level in (("medium", "medium"), ("xhigh", "high"), ("none", "low")):
            body = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
            assert server.prompt_of("/v1/chat/completions", body).startswith(f"Level {level}\n")


def test_stop_strings_cut_the_answer_and_not_the_reasoning(thinker):
    assert answer(thinker, "<think>a\n\nb</think>\n\nc\n\nd", stop="\n\n") == ("a\n\nb", "c", 0, "stop")


def test_a_continued_message_goes_on_where_it_stands(thinker):
    for begun, want in (("<think>\nSo", ("it is.", "Yes")), ("So", ("", " it is.</think>Yes"))):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
        body = {
            "messages": messages,
            "continue_final_message": True,
            "seed": thinker.reciting(" it is.", *"</think>Yes"),
        }
        message = thinker.request("/v1/chat/completions", body).json()["choices"][0]["message"]
        assert (message.get("reasoning", ""), message["content"]) == want


def test_a_family_of_the_last_release_keeps_its_thinking_in_the_content(text_model, tmp_path, caplog):
    folder = model_with(text_model, tmp_path / "model", DIALECTS["hermes"].template, model_type="qwen3")
    thought = f"<think>\n{CALL}\n</think>"
    with caplog.at_level("INFO", "llmc"), ScriptedServer(folder) as server:
        assert "--reasoning-parser auto separates it" in caplog.text
        assert answer(server, f"{thought}\n\nNo.", tools=TOOLS) == ("", f"{thought}\n\nNo.", 0, "stop")
        assert answer(server, f"{thought}\n\n{CALL}", tools=TOOLS) == ("", thought, 1, "tool_calls")
        assert json.loads(answer(server, thought, response_format=FORMAT)[1]) == {"a": 1}
        reply = server.client.responses.create(input="Hi", extra_body={"seed": server.reciting(f"{thought}No.")})
        assert reply.output_text == "No."
    with ScriptedServer(folder, chat=ChatSettings(reasoning_parser="auto")) as server:
        assert answer(server, f"{thought}\n\nNo.") == (CALL, "No.", 0, "stop")


def test_a_forced_call_is_one_where_the_prompt_opens_inline_thinking(text_model, tmp_path):
    opens = DIALECTS["hermes"].template + "{% if add_generation_prompt %}<think>\n{% endif %}"
    with ScriptedServer(model_with(text_model, tmp_path / "model", opens, model_type="qwen3")) as server:
        assert answer(server, CALL, tools=TOOLS, tool_choice="required") == ("", "", 1, "tool_calls")


@pytest.mark.parametrize(("before", "reasoning", "kept"), [("OK.", "", "OK."), ("<think>a</think>\n", "a", "")])
def test_a_call_in_a_later_block_of_thinking_is_no_call(thinker, before, reasoning, kept):
    block = f"<think>{CALL}</think>"
    assert answer(thinker, f"{before}{block}No.", tools=TOOLS) == (reasoning, f"{kept}{block}No.", 0, "stop")
    assert answer(thinker, before + block + CALL, tools=TOOLS) == (reasoning, kept + block, 1, "tool_calls")


def test_a_call_that_a_stop_string_cuts_is_not_offered_to_be_run(thinker):
    call = CALL.replace("{}", '{"path": "/a END b"}')
    assert answer(thinker, call, tools=TOOLS, stop="END")[2:] == (1, "stop")
    assert answer(thinker, call, tools=TOOLS, stop="</tool_call>")[2:] == (1, "tool_calls")
    body = {"input": "Hi", "tools": [{"type": "function", "name": "f"}], "stop": "END", "seed": thinker.reciting(call)}
    assert thinker.request("/v1/responses", body).json()["output"][0]["status"] == "incomplete"


def test_the_word_that_opens_phi_4s_calls_is_text_beside_a_strict_tool(text_model, tmp_path):
    phi4, text = DIALECTS["phi4"], "Use import functools and go."
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    with ScriptedServer(model_with(text_model, tmp_path / "model", phi4.template, phi4.tokens)) as server:
        assert answer(server, text, tools=strict) == ("", text, 0, "stop")


def test_a_preamble_and_the_final_answer_are_paragraphs(text_model, tmp_path):
    harmony = DIALECTS["harmony"]
    output = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>4."
    with ScriptedServer(model_with(text_model, tmp_path / "model", harmony.template, harmony.tokens)) as server:
        assert answer(server, output)[1] == "Wait.\n\n4."


def test_with_no_parser_the_switch_still_works_and_a_budget_is_refused(text_model, tmp_path):
    folder = model_with(text_model, tmp_path / "model", DIALECTS["qwen3_xml"].template)
    path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
    with ScriptedServer(folder, chat=ChatSettings(reasoning_parser="none")) as server:
        assert "</think>" in server.prompt_of(path, body | {"reasoning_effort": "none"})
        assert "--reasoning-parser none" in server.request(path, body | {"thinking_token_budget": 1}).text
