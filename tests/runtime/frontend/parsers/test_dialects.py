"""Every family's calls and reasoning: parsed, forced by a grammar, and sent back."""

import json
import random
from typing import Literal

import pydantic
import pytest

from llmc.config import ModelConfig
from llmc.runtime.frontend.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from llmc.runtime.grammar.grammar import Grammars
from tests.runtime.dialects import DIALECTS, model_with
from tests.runtime.frontend.parsers.round_trip import QUESTION, TOOLS, Model, as_answer, as_message, random_answer

END_OF_TURN = 2


class Stay(pydantic.BaseModel, extra="forbid"):
    nights: int = pydantic.Field(ge=1, le=9)


class Trip(pydantic.BaseModel, extra="forbid"):
    pets: bool = False
    city: Literal["Paris", "Paris Nord", "7"]
    code: str = pydantic.Field(pattern=r"^[0-9]{3}$")
    stay: Stay | None = None


BOOK = {"type": "function", "function": {"name": "book", "parameters": Trip.model_json_schema(), "strict": True}}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
STRICT = [BOOK, {"type": "function", "function": {"name": "note", "parameters": NOTE, "strict": True}}, TOOLS[0]]


@pytest.fixture(scope="module", params=[(name, whole) for name in DIALECTS for whole in (True, False)], ids=str)
def model(request, text_model, tmp_path_factory):
    """With the markers as special tokens, and with a tokenizer that spells them out."""
    name, whole = request.param
    dialect = DIALECTS[name]
    folder = model_with(text_model, tmp_path_factory.mktemp(name) / "model", dialect.template, dialect.tokens * whole)
    model = Model(folder)
    model.dialect, model.grammars = dialect, Grammars(folder / "tokenizer.json", ModelConfig.load(folder))
    model.tool_format, model.reasoning_format = TOOL_FORMATS[name], REASONING_FORMATS.get(dialect.parsers[1])
    return model


def answers(model, count):
    choose, dialect = random.Random(17), model.dialect
    traits = {"text_with_calls": dialect.text_with_calls, "parallel": dialect.parallel}
    return choose, [random_answer(choose, reasons=bool(model.reasoning_format), **traits) for _ in range(count)]


def thinking(model, reasoning):
    """What the model generates up to its answer."""
    if not model.reasoning_format:
        return ""
    before = model.written((reasoning, "ANSWER", [])).partition("ANSWER")[0]
    return before.removesuffix("<response>").removesuffix(model.reasoning_format.answer_opening)


def generate(model, prepared, script, choose):
    """Tokens that spell the script for as long as the constraints allow that, and then random ones."""
    matcher, tokens = model.grammars.matcher(prepared.engine_requests[0]), []
    rest, piece = script.encode(), model.tokenizer.piece
    while len(tokens) < 3000:
        mask = int.from_bytes(matcher.mask(), "little")
        allowed = [token for token in range(512) if mask >> token & 1]
        fitting = [token for token in allowed if rest.startswith(piece(token))]
        markers = [token for token in fitting if token in model.tokenizer.control_ids]
        ending = [END_OF_TURN] * (not rest and END_OF_TURN in allowed)
        tokens.append(choose.choice(markers or fitting or ending or allowed))
        rest = rest[len(piece(tokens[-1])) :] if fitting else b""
        if tokens[-1] == END_OF_TURN or matcher.accept(tokens[-1]):
            return model.parse(prepared, tokens)
    raise AssertionError(model.tokenizer.decode(tokens[:300]))


def test_every_format_has_a_dialect():
    assert {one.parsers[0] for one in DIALECTS.values()} == TOOL_FORMATS.keys()
    assert {one.parsers[1] for one in DIALECTS.values()} == {"none", *REASONING_FORMATS}


def test_the_template_chooses_the_parsers(model):
    assert (
        "parser is {}, and the reasoning parser is {}.".format(*model.dialect.parsers)
        in model.processor.describe_chat()
    )


def test_random_answers_parse_back_however_their_tokens_are_cut(model):
    prepared, (choose, wanted) = model.prepare(tools=TOOLS), answers(model, 60)
    for answer in wanted:
        text = model.written(answer)
        output = model.parse(prepared, model.cut(text, choose))
        assert json.dumps(as_answer(output)) == json.dumps(answer), text  # as JSON, or 1 would equal true
        assert output.finish_reason == ("tool_calls" if answer[2] else "stop")


def test_whatever_is_replied_can_be_sent_back(model):
    """Also an answer that was cut short anywhere, and several calls where the template takes one."""
    prepared, (choose, wanted) = model.prepare(tools=TOOLS), answers(model, 12)
    for answer in [*wanted, ("", "", [("look", {"count": 1}), ("look", {"count": 2})])]:
        message = as_message(*answer)
        if answer in wanted:
            tokens = model.cut(model.written(answer), choose)
            output = model.parse(prepared, tokens[: choose.randint(0, len(tokens))], "length")
            calls = [
                {"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in output.tool_calls
            ]
            message = {"role": "assistant", "content": output.text, "reasoning": output.reasoning, "tool_calls": calls}
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"RESULT{at}"}
            for at, call in enumerate(message["tool_calls"])
        ]
        rules = [{"role": role, "content": role.upper()} for role in ("system", "developer")]
        late = [{"role": "system", "content": "REMINDER"}, {"role": "user", "content": "AGAIN"}]
        prompt = model.prompt(*rules, QUESTION, message, *results, *late, tools=TOOLS)
        places = [prompt.index(one["content"]) for one in (*rules, QUESTION, *results, *late)]
        assert places == sorted(places) and "mcp__files-2" in prompt


def test_a_call_drafted_in_reasoning_is_no_call(model):
    if not model.reasoning_format:
        pytest.skip("the family does not reason")
    choose, draft = random.Random(1), "I could " + model.tool_format.write([("book", {"city": "Oslo"})]) + " or not."
    script = thinking(model, "DRAFT").replace("DRAFT", draft) + model.reasoning_format.answer_opening + "No."
    free = model.prepare(tools=[TOOLS[0] | {"function": {"name": "book"}}])
    assert as_answer(model.parse(free, model.cut(script, choose))) == (draft, "No.", [])
    assert as_answer(generate(model, model.prepare(tools=STRICT), script, choose)) == (draft, "No.", [])


def test_forced_calls_follow_their_schema_after_free_reasoning(model):
    prepared, choose = model.prepare(tools=[BOOK], tool_choice="required"), random.Random(2)
    for _ in range(6):
        output = generate(model, prepared, thinking(model, "Hm {") + model.tool_format.trigger, choose)
        assert (output.reasoning, output.text) == ("Hm {" * bool(model.reasoning_format), "") and output.tool_calls
        for call in output.tool_calls:
            Trip.model_validate_json(call.arguments, strict=True)


def test_strict_tools_are_enforced_under_auto_and_the_others_are_not(model):
    prepared, choose, form = model.prepare(tools=STRICT), random.Random(3), model.tool_format
    text, before = "A <b> [c] {d}." * model.dialect.text_with_calls, thinking(model, "Hm")
    for calls in ([("note", {"text": '12 <b> "c"\n'})], [("look", {"text": "12", "count": 12, "flag": True})]):
        assert as_answer(generate(model, prepared, before + text + form.write(calls), choose))[1:] == (text, calls)
    wrong = before + text + form.write([("book", {"city": "Oslo"})])
    output = generate(model, model.prepare(tools=[BOOK]), wrong, choose)
    assert output.text == text
    Trip.model_validate_json(output.tool_calls[0].arguments, strict=True)


def test_other_spellings_are_read_and_enforced(model):
    if not model.tool_format.other_spellings:
        pytest.skip("the format has one spelling")
    (form,), choose, calls = model.tool_format.other_spellings, random.Random(3), [("note", {"text": "12"})]
    lax = [{"type": "function", "function": {"name": "note", "parameters": NOTE}}]
    for tools in (lax, STRICT):
        output = generate(model, model.prepare(tools=tools), "So." + form.write(calls), choose)
        assert as_answer(output)[1:] == ("So.", calls)
    output = generate(model, model.prepare(tools=[BOOK]), '<tool_call>[{"arguments": {"city": "Oslo"}}]', choose)
    Trip.model_validate_json(output.tool_calls[0].arguments, strict=True)


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_reasoning_and_a_schema_binds_what_follows(model, budget):
    if not model.reasoning_format:
        pytest.skip("the family does not reason")
    prepared = model.prepare(guided_json=Trip.model_json_schema(), thinking_token_budget=budget)
    output = generate(model, prepared, thinking(model, "\N{GIRAFFE FACE}" * 40), random.Random(4))
    assert output.reasoning in (
        ["\N{GIRAFFE FACE}" * count for count in (1, 2)] if budget else [""]
    )  # four tokens each
    Trip.model_validate_json(output.text, strict=True)
