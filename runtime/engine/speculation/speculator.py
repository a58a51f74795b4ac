"""Decides, step by step, what to draft: as much as gives the most tokens a second, which may be nothing."""

import functools
import math
import time
from collections import abc, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from llmc.runtime.engine.scheduler import Batch, Scheduler
from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.engine.speculation import tree
from llmc.runtime.engine.speculation.estimates import GROWTH, Duration, Odds, StepCosts
from llmc.runtime.engine.speculation.proposer import Level, Proposer
from llmc.runtime.messages.packing import Shape, padded
from llmc.runtime.messages.step import ADAPTIVE_DRAFT_TOKENS, MAX_DRAFTING_SEQUENCES, MAX_TREE_TOKENS, EngineLimits

LEAST_CHANCE = 0.02
LEAST_GAIN = 1.05  # a smaller one is within the estimates' errors
HORIZON = 256  # tokens that a sequence is taken to go on for, to repay a proposer's catching up
MOST_PATIENCE = 64
IDLE_SHARE, LONGEST_REST = 0.005, 32  # of the time, for finding that nothing is worth drafting; and steps between looks


@dataclass
class Draft:
    """The draft tokens for one sequence in one step."""

    sequence: Sequence
    length: int  # of the text that they follow
    room: int
    levels: list[Level]
    open: bool = True  # whether the proposer can be asked for more
    chances: dict[int, list[float]] = field(default_factory=dict)  # of `levels`, by depth, once asked for

    @property
    def sampled(self) -> bool:
        return self.sequence.request.sampling.temperature > 0


class Choice(NamedTuple):
    nodes: list[tree.Node]
    gain: float  # in tokens a second, over a plain step


@dataclass
class Pace:
    """What is known of batches of about one size."""

    steps: StepCosts
    level: Duration = field(default_factory=lambda: Duration(trials=3))  # a call of `deepen`, and weighing what it gave
    # Only a plain step shows what drafting costs, so one follows every `patience` steps with draft tokens.
    patience: int = 2
    streak: int = 0


@functools.lru_cache(maxsize=1024)
def _confidence_kind(sampled: bool, depth: int, confidence: float) -> abc.Hashable:
    confidence = min(max(confidence, 0.01), 0.95)
    return sampled, depth > 0, round(math.log2(confidence / (1 - confidence)))


def _place_kind(sampled: bool, depth: int, rank: int) -> abc.Hashable:
    return sampled, min(depth, 4), rank, "place"


def _padded_tokens(graphs: tuple[Shape, ...], size: int, draft_tokens: int) -> int:
    return padded(Shape(size + draft_tokens, size, size + draft_tokens), graphs).tokens


class Speculator:
    def __init__(
        self,
        proposer: Proposer,
        limits: EngineLimits,
        *,
        draft_length: int = 0,
        device: str = "cpu",
        graphs: tuple[Shape, ...] = (),
        clock: abc.Callable[[], float] = time.perf_counter,
    ) -> None:
        """A `draft_length` fixes the draft tokens for each sequence. Steps are padded to `graphs`."""
        self.proposer, self._fixed, self._clock = proposer, bool(draft_length), clock
        self._padded = functools.cache(functools.partial(_padded_tokens, graphs))
        self._most = draft_length or ADAPTIVE_DRAFT_TOKENS
        self._step_tokens = min(MAX_TREE_TOKENS, limits.prefill_chunk_size)
        self._rivals = 1 if limits.has_state else MAX_TREE_TOKENS  # for one place; recurrent layers verify only chains
        self._pipelined = device == "cuda"
        self._odds, self._reading = Odds(), Duration(trials=2)  # the latter is for a token of catching up
        self._paces: dict[int, Pace] = defaultdict(lambda: Pace(StepCosts(GROWTH[device])))
        self._drafts: list[Draft] = []  # of the step that is running
        self._waited_for: Batch | None = None
        self._began = 0.0  # when the last step ended, plus the time spent proposing since
        self._last_size = 0  # of the last step, if it was measured
        self._measured_at = 0  # the last step that was
        self._rest = 0  # steps to let pass without a look

    def worthwhile(self, sequences: abc.Collection[Sequence]) -> bool:
        """Whether to wait for the step in flight, so that the next can draft. Their texts are a token behind."""
        drafts, choice = self._look(sequences, lambda sequence: min(self._most, sequence.room_for_drafts))
        if not choice.nodes:
            return False
        ready = any(not self.proposer.lag(draft.sequence) for draft in drafts)
        return ready or self._laggard(drafts, len(sequences), choice.gain) is not None

    def propose(self, scheduler: Scheduler, batch: Batch) -> None:
        """Add draft tokens to a batch that is about to run with no other in flight."""
        self._waited_for, size = batch, len(batch.spans)
        if batch.prefill_tokens or self._rest:
            return
        drafts, choice = self._look(batch.sequences, lambda sequence: scheduler.reserve(sequence, self._most))
        self._drafts = drafts
        if choice.nodes and self.proposer.outlook:
            self._catch_up(drafts, size, choice.gain)
            choice = self._deepen(drafts, size)
        for index in {node.tree for node in choice.nodes}:
            scheduler.add_draft_tokens(
                batch, drafts[index].sequence, tree.draft_tokens(choice.nodes, index, drafts[index].levels)
            )

    def learn(self, batch: Batch) -> None:
        """Hear of every step, once the scheduler has recorded it."""
        now, size = self._clock(), len(batch.spans)
        for draft in self._drafts:
            self._judge(draft)
        self._odds.end_step()
        self._rest = max(self._rest - 1, 0)
        measured = not (self._rest or batch.prefill_tokens) and size <= MAX_DRAFTING_SEQUENCES
        if measured:
            self._measure(batch, max(now - self._began, 1e-6))
        self._drafts, self._began, self._last_size = [], now, size if measured else 0

    def _judge(self, draft: Draft) -> None:
        """Every candidate whose place the text has now reached, whether or not it was in the tree."""
        odds, outlook, generated = self._odds, self.proposer.outlook, draft.sequence.tokens[draft.length :]
        for depth, (level, token) in enumerate(zip(draft.levels, generated, strict=False)):
            for rank, (draft_token, confidence) in enumerate(level):
                odds.count(_confidence_kind(draft.sampled, depth, confidence), confidence, draft_token == token)
                odds.count(draft.sampled, confidence, draft_token == token)
                if outlook:
                    odds.count(_place_kind(draft.sampled, depth, rank), outlook[depth][rank], draft_token == token)

    def _measure(self, batch: Batch, seconds: float) -> None:
        size, steps = len(batch.spans), self._odds.step - self._measured_at
        pace, self._measured_at = self._paces[size.bit_length()], self._odds.step
        tokens = self._padded(size, batch.draft_tokens)
        pace.steps.measure(tokens, batch is self._waited_for, seconds, follows=size == self._last_size)
        for estimate in (pace.steps, pace.level, self._reading):
            estimate.drift(steps)
        pace.streak = max(pace.streak, 0) + 1 if batch.draft_tokens else min(pace.streak + 1, 0)
        if pace.streak >= pace.patience:
            pace.streak, pace.patience = -1, min(2 * pace.patience, MOST_PATIENCE)

    def _look(
        self, sequences: abc.Collection[Sequence], room: abc.Callable[[Sequence], int]
    ) -> tuple[list[Draft], Choice]:
        """The drafts that a lookup gives, and the best choice if the proposer then did as well as expected."""
        size = len(sequences)
        if self._rest or not 0 < size <= min(MAX_DRAFTING_SEQUENCES, self._step_tokens - 1):
            return [], Choice([], 1.0)
        began, pace = self._clock(), self._paces[size.bit_length()]
        rooms = [(sequence, room(sequence)) for sequence in sequences]
        drafts = [Draft(s, len(s.tokens), room, self.proposer.look_up(s, room)) for s, room in rooms if room > 0]
        choice = self._choose(drafts, size, hopeful=True)
        if not (choice.nodes or self._fixed) and pace.steps.known and pace.streak >= 0:
            share = (self._clock() - began) / pace.steps.seconds(size, False)
            self._rest = min(round(share / IDLE_SHARE), LONGEST_REST)
        return drafts, choice

    def _laggard(self, drafts: list[Draft], size: int, gain: float) -> Sequence | None:
        """The sequence that the proposer is least behind on, if catching up would pay."""
        lags = {draft.sequence: lag for draft in drafts if (lag := self.proposer.lag(draft.sequence))}
        if not lags:
            return None
        sequence = min(lags, key=lags.__getitem__)
        token_seconds = self._paces[size.bit_length()].steps.seconds(size, not self._pipelined) / size
        saved = min(sequence.limit - len(sequence.tokens), HORIZON) * token_seconds * (1 - 1 / gain)
        return sequence if self._fixed or saved > lags[sequence] * self._reading.seconds else None

    def _catch_up(self, drafts: list[Draft], size: int, gain: float) -> None:
        """On one sequence in a step: that bounds the pause, and what is lost if the draft tokens then prove bad."""
        if laggard := self._laggard(drafts, size, gain):
            began = self._clock()
            tokens = self.proposer.catch_up(laggard)
            self._reading.measure(self._spend(began) / tokens)
        for draft in drafts:
            draft.open = not self.proposer.lag(draft.sequence)

    def _deepen(self, drafts: list[Draft], size: int) -> Choice:
        """Ask for a level, and for each further one that promises more than it costs."""
        choice, depth = Choice([], 1.0), 0
        while asked := [draft for draft in drafts if draft.open]:
            began = self._clock()
            levels = self.proposer.deepen([draft.sequence for draft in asked], depth)
            depth += 1
            for draft, level in zip(asked, levels, strict=True):
                draft.levels.append(level)
                draft.open = bool(level) and depth < min(draft.room, len(self.proposer.outlook))
            choice, hope = (self._choose(drafts, size, hopeful) for hopeful in (False, True))
            seconds = self._spend(began)
            if any(levels):  # otherwise it had nothing to run
                self._paces[size.bit_length()].level.measure(seconds)
            if all(node.depth < depth for node in hope.nodes) or (hope.gain <= choice.gain and not self._fixed):
                break
        return choice

    def _choose(self, drafts: list[Draft], size: int, hopeful: bool) -> Choice:
        """The best drafts for a step of `size` sequences. If `hopeful`, levels that are not made yet count too."""
        pace = self._paces[size.bit_length()]
        if not drafts or not (self._fixed or (pace.steps.known and pace.streak >= 0)):
            return Choice([], 1.0)
        made = max(len(draft.levels) for draft in drafts)
        plain = size / pace.steps.seconds(self._padded(size, 0), not self._pipelined)
        nodes, tokens, levels, best, best_count = [], float(size), made, 0.0, 0
        step_tokens, step_seconds = 0, 0.0
        for node in tree.likeliest(
            lambda index, depth: self._chances(drafts[index], depth, hopeful)[: self._rivals],
            [draft.room for draft in drafts],
            0.0 if self._fixed else LEAST_CHANCE,
        ):
            nodes.append(node)
            tokens, levels = tokens + node.chance, max(levels, node.depth + 1)
            if size + len(nodes) > step_tokens:  # otherwise it takes the place of padding
                step_tokens = self._padded(size, len(nodes))
                step_seconds = pace.steps.seconds(step_tokens, True)
            gain = tokens / (step_seconds + (levels - made) * pace.level.seconds) / plain
            if gain > best or self._fixed:
                best, best_count = gain, len(nodes)
            if gain < 0.85 * best or size + len(nodes) == self._step_tokens:
                break
        return Choice(nodes[:best_count], best) if self._fixed or best > LEAST_GAIN else Choice([], 1.0)

    def _chances(self, draft: Draft, depth: int, hopeful: bool) -> list[float]:
        chance, sampled, outlook = self._odds.chance, draft.sampled, self.proposer.outlook
        if depth < len(draft.levels):
            if depth not in draft.chances:
                claims = [confidence for _, confidence in draft.levels[depth]]
                draft.chances[depth] = [chance(_confidence_kind(sampled, depth, c), c, wider=sampled) for c in claims]
            return draft.chances[depth]
        if not (hopeful and draft.open and depth < len(outlook)):
            return []
        return [chance(_place_kind(sampled, depth, rank), claim) for rank, claim in enumerate(outlook[depth])]

    def _spend(self, began: float) -> float:
        """The seconds since `began`, which were the proposer's and so are not the step's."""
        seconds = self._clock() - began
        self._began += seconds
        return seconds
