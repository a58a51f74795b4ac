"""What ends a choice, and how each choice's `Detokenizer` is put together."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llmc.runtime.frontend.answer_plan import AnswerPlan
from llmc.runtime.frontend.detokenizer import Detokenizer
from llmc.runtime.frontend.parsers.reasoning import ReasoningParser, VerbatimReasoningParser
from llmc.runtime.frontend.parsers.registry import STRAYS
from llmc.runtime.frontend.parsers.tool_parser import ToolParser
from llmc.runtime.frontend.prompt import Conversation
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.frontend.tokenizer import Tokenizer


class Stops(NamedTuple):
    strings: Sequence[str]
    tokens: frozenset[int]


def split_stops(stops: Sequence[str], controls: Mapping[str, int]) -> Stops:
    """A template's stops. A control token never reaches the text, so one that holds such a token becomes that token."""
    strings, tokens = [], set()
    for stop in filter(None, stops):
        if held := [control for control in controls if control in stop]:
            tokens.add(controls[min(held, key=stop.index)])
        else:
            strings.append(stop)
    return Stops(strings, frozenset(tokens))


def detokenizer_factory(plan: AnswerPlan, tokenizer: Tokenizer, stops: Stops) -> Callable[[], Detokenizer]:
    """`stops` are all but the request's own strings."""
    content, sampling, reasoning = plan.prompt.content, plan.prompt.sampling, plan.reasoning_format
    schemas, enforced, parallel = plan.callable, plan.enforced, plan.prompt.tools.parallel
    stage, inline = plan.stage, plan.inline
    stray = None if enforced else STRAYS.get(plan.tool_format)
    formats = [plan.tool_format, *plan.tool_format.other_spellings, *filter(None, [stray])] if schemas else []
    own = [stop for stop in sampling.stop if stop]
    kept = own if sampling.include_stop_str_in_output else ()
    # Reasoning that is kept apart is not the answer, so the request's stop strings do not cut it.
    apart = bool(reasoning and not inline and own)

    markers = {marker for form in (*formats, reasoning) if form for marker in form.markers}
    markers |= set(tokenizer.control_pattern.findall("\0".join(own)))
    if starts := tuple(stop for stop in own if stop[0] in tokenizer.control_initials):  # such as "<|"
        markers |= {control for control in tokenizer.controls if control.startswith(starts)}
    hidden = tokenizer.control_ids if sampling.skip_special_tokens else frozenset()
    textless = hidden - {tokenizer.controls.get(marker) for marker in markers}
    if sampling.skip_special_tokens or not sampling.include_stop_str_in_output:
        textless |= stops.tokens
    unseen = [one for one in reasoning.markers if tokenizer.controls.get(one) in hidden] if reasoning else []
    # An answer is a new text. A continuation keeps the space that joins it to its prompt.
    is_answer = isinstance(content, Conversation) and not content.continue_final_message
    drop_first_space = is_answer and tokenizer.drops_first_space

    def new_detokenizer() -> Detokenizer:
        return Detokenizer(
            tokenizer,
            TextStream(stops.strings if apart else [*own, *stops.strings], kept, drop_first_space=drop_first_space),
            textless,
            (VerbatimReasoningParser if inline else ReasoningParser)(reasoning, stage) if reasoning else None,
            TextStream(own, kept) if apart else None,
            ToolParser(formats, schemas, parallel=parallel, enforced=enforced, reasoning=reasoning)
            if formats
            else None,
            own,
            unseen,
        )

    return new_detokenizer
