"""An order's progress inside the scheduler."""

import contextlib
import math
from array import array
from collections.abc import Iterable

from llmc.runtime.messages.request import Guide, Order, RequestError
from llmc.runtime.messages.step import Span

NO_SEAT = -1


class Sequence:
    """`computed` and `pending` count work that is submitted, which runs up to a step ahead of `tokens`."""

    def __init__(self, order: Order, longest: int, guide: Guide | None) -> None:
        self.order = order
        self.guide = guide
        self.tokens = array("i", order.prompt)
        self.tokens.extend(array("i", order.output))
        self.prompt_length = len(order.prompt)
        self.limit = min(self.prompt_length + order.max_tokens, longest)  # it ends when it has this many tokens
        self.scored = self.prompt_length - 1 if order.scored is None else order.scored  # submitted, like `computed`
        self.pending = 0  # samples that have not come back
        self.digests: list[bytes] = []
        self.started = False
        self.ended = False
        self._early_bias = order.bias
        if order.min_tokens:
            self._early_bias = tuple((dict(order.bias) | dict.fromkeys(order.stop_tokens, -math.inf)).items())

        # Lost on preemption:
        self.seat = NO_SEAT
        self.pages = array("i")
        self.computed = 0  # tokens in the cache
        self.published = 0  # pages offered to the prefix cache
        self.owes_history = False

    @property
    def scores_owed(self) -> bool:
        return self.scored < self.prompt_length - 1

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: the others are run for their logits."""
        return self.scored if self.scores_owed else len(self.tokens) - 1

    @property
    def room_for_guesses(self) -> int:
        """Every guess is followed by a draw, which must be within the limit and have the same bias as the first."""
        unbanned = self.prompt_length + self.order.min_tokens
        return (min(unbanned, self.limit) if len(self.tokens) < unbanned else self.limit) - len(self.tokens) - 1

    def draw_in(self, span: Span) -> None:
        """Make `span`, which reaches the last token, sample the next."""
        span.sample = True
        early = len(self.tokens) + self.pending - self.prompt_length < self.order.min_tokens
        span.bias = self._early_bias if early else self.order.bias
        if self.owes_history:
            span.history = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
            self.owes_history = False
        if self.guide:
            span.mask = self.guide.mask()
        self.pending += 1

    def guess_in(self, span: Span, guesses: Iterable[tuple[int, int]]) -> None:
        """Add (token, parent) to a span that decodes, but for those that the grammar forbids or ends with."""
        tokens, parents, places = list(span.tokens), [-1], {0: 0}
        states = [(self.guide, span.mask)] if self.guide and span.mask else []
        for number, (token, parent) in enumerate(guesses, start=1):
            if parent not in places:
                continue
            if states:
                if not (state := _follow(*states[places[parent]], token)):
                    continue
                states.append(state)
            places[number] = len(tokens)
            tokens.append(token)
            parents.append(places[parent])
        if len(tokens) > 1:
            span.tokens, span.parents, span.guess_masks = tokens, parents, [mask for _, mask in states[1:]]


def _follow(guide: Guide, mask: bytes, token: int) -> tuple[Guide, bytes] | None:
    # If the grammar cannot go on, that is an error only once the token is really drawn.
    with contextlib.suppress(RequestError):
        if mask[token // 8] >> token % 8 & 1 and (further := guide.after(token)):
            return further, further.mask()
    return None
