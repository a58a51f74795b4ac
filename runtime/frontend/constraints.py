"""The grammar that a prompt's output format and tools impose on its answer. Reasoning before the answer is free."""

from collections.abc import Collection, Mapping

from llmc.runtime.frontend.answer_plan import AnswerPlan
from llmc.runtime.frontend.prompt import ANY_OBJECT, Lark
from llmc.runtime.frontend.tokenizer import FileTokenizer, Tokenizer
from llmc.runtime.grammar.grammar import check_grammar, without_forcing_if_needed
from llmc.runtime.grammar.rules import Rules
from llmc.runtime.messages.request import RequestError


def grammar_for(plan: AnswerPlan, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> str | None:
    """A checked Lark grammar, or None for free text, in which the model writes any calls unaided."""
    prompt, enforced, reasoning = plan.prompt, plan.enforced, plan.reasoning_format
    wanted = None if plan.forces_call else prompt.output_format  # a forced call is the whole answer
    if wanted is None and not enforced:
        return None
    param = "tools" if enforced else prompt.format_param
    if not isinstance(tokenizer, FileTokenizer):
        raise RequestError(f"{param}: this model has no tokenizer, so it cannot follow a grammar.", param)

    rules, answers = Rules(tokenizer.added, stop_tokens, param), []
    opening = rules.literal(reasoning.answer_opening, reasoning.markers) if reasoning else ""
    if wanted is not None:
        value = rules.nested(wanted.source) if isinstance(wanted, Lark) else rules.json(wanted)
        # By itself first, so that an error names the right field.
        check_grammar(rules.source(value), prompt.format_param, "grammar" if isinstance(wanted, Lark) else "schema")
        answers.append(f"{opening} {value}")
    if enforced:
        schemas = {name: schema if name in enforced else ANY_OBJECT for name, schema in plan.callable.items()}
        parallel = prompt.tools.parallel and isinstance(prompt.tools.choice, str)
        forms = (plan.tool_format, *(() if plan.forces_call else plan.tool_format.other_spellings))
        calls = {form.trigger: form.grammar(rules, schemas, parallel) for form in forms}
        answers += map(" ".join, calls.values()) if plan.structured else _text_or_calls(plan, rules, opening, calls)
    # Programs that get reasoning inline expect a structured answer to be the whole text.
    before = reasoning.grammar(rules, plan.stage) if reasoning and not (plan.inline and plan.structured) else ""
    start = f"{before} ({' | '.join(answers)})"
    if reasoning and before and not plan.structured:  # no answer is owed, so the model may end its turn anywhere
        start += f" | {reasoning.unfinished_grammar(rules, plan.stage)}"
    grammar = rules.source(start)
    if enforced:
        check_grammar(grammar, "tools")
    return without_forcing_if_needed(grammar, tokenizer.added)


def _text_or_calls(plan: AnswerPlan, rules: Rules, opening: str, calls: Mapping[str, list[str]]) -> list[str]:
    """Free text, which becomes calls at a trigger, a key of `calls`. It must not pass for the start of reasoning."""
    form, reasoning = plan.tool_format, plan.reasoning_format
    if opening:  # each message has a header, which says whether it is text or a call
        return [f"{opening} {rules.text(form.markers, other_tokens=True)}", *map(" ".join, calls.values())]
    starts = [reasoning.trigger] if reasoning else []
    if not form.after_text:
        return [rules.text((), [*starts, *calls], other_tokens=True), *map(" ".join, calls.values())]
    answers = [rules.text(calls, starts, other_tokens=True)]
    for trigger, (_, *rest) in calls.items():
        others = [other for other in calls if other != trigger]
        answers.append(" ".join([rules.text_until(trigger, starts, without=others, other_tokens=True), *rest]))
    return answers
