"""What draft tokens bring and what they cost, learnt while the engine runs.

Every estimate starts hopeful and drifts back there unless it is measured again. So speculation that has been given up
is tried again now and then, at a cost of about a hundredth of the time.
"""

import math
from collections.abc import Hashable

SUREST = 0.98
TRUST = 2  # in a claim, as a number of outcomes: a few unlucky draft tokens must not end the drafting
MEMORY = 0.997  # the share of its weight that a draft token's outcome keeps from one step to the next
KEPT = 0.99  # likewise, from one outcome of its kind to the next
DRIFT = 0.002  # the share of the way that a cost goes back in a step
# For each doubling of a step's tokens from 1 to 64, how many times its time doubles. Then the same for a step that
# is not submitted ahead, so that the device waits for the host.
GROWTH = {"cpu": (0.15, 0.3, 0.6, 0.8, 0.9, 0.9, 0.0), "cuda": (0.15, 0.03, 0.08, 0.25, 0.4, 0.5, 0.1)}


class Odds:
    """Corrects claimed chances by how often claims of the same kind came true."""

    def __init__(self) -> None:
        self.step = 0
        self._kinds: dict[Hashable, tuple[float, float, int]] = {}  # right, claimed, and the step they stood at
        self._worths: dict[Hashable, float] = {}  # of a claim, in this step

    def chance(self, kind: Hashable, claim: float, wider: Hashable = None) -> float:
        """A kind with few outcomes is taken to be like the `wider` one."""
        if (worth := self._worths.get((kind, wider))) is None:
            worth = 1.0
            for right, claimed in map(self._sums, (wider, kind)):
                worth = (right + TRUST * worth) / (claimed + TRUST)
            self._worths[kind, wider] = worth
        return min(claim * worth, SUREST)

    def end_step(self) -> None:
        """The outcomes counted since the last call now bear on `chance`."""
        self.step += 1
        self._worths.clear()

    def count(self, kind: Hashable, claim: float, came_true: bool) -> None:
        right, claimed = self._sums(kind)
        self._kinds[kind] = (KEPT * right + came_true, KEPT * claimed + claim, self.step)

    def _sums(self, kind: Hashable) -> tuple[float, float]:
        right, claimed, step = self._kinds.get(kind, (0.0, 0.0, 0))
        weight = MEMORY ** (self.step - step)
        return right * weight, claimed * weight


class Duration:
    """How long something takes, in seconds. Delays come from elsewhere, so it falls faster than it rises."""

    def __init__(self, trials: int = 1) -> None:
        """It is 0 for so many measurements, and then their least. A first run is slow, and must not be the last."""
        self.seconds = 0.0
        self._trials, self._measured = trials, math.inf

    def measure(self, seconds: float) -> None:
        old, self._trials = self._measured, self._trials - 1
        if self._trials >= 0 or seconds < old / 2:
            self._measured = min(old, seconds)
        else:
            self._measured += 0.25 * (min(seconds, 1.5 * old) - old)
        self.seconds = 0.0 if self._trials > 0 else self._measured

    def drift(self, steps: int) -> None:
        """Until the next measurement."""
        self.seconds *= (1 - DRIFT) ** steps


class StepCosts:
    """A step's time by its number of tokens, for batches of about one size.

    It learns from the ratios of neighbouring steps, which neither the texts' lengths nor other load will move.
    """

    def __init__(self, hoped: tuple[float, ...]) -> None:
        self._hoped, self._growth = hoped, list(hoped)
        self._unit = Duration()
        self._before: tuple[list[float], float] | None = None  # the last step's terms, and log2 of its seconds

    @property
    def known(self) -> bool:
        return self._unit.seconds > 0

    def seconds(self, tokens: int, waited_for: bool) -> float:
        return (self._unit.seconds or 1.0) * 2 ** self._doublings(tokens, waited_for)

    def measure(self, tokens: int, waited_for: bool, seconds: float, follows: bool) -> None:
        """`follows` says that the step before had the same sequences, and was measured too."""
        growth, octaves, log = self._growth, math.log2(tokens), math.log2(seconds)
        terms = [min(max(octaves - octave, 0), 1) for octave in range(len(growth) - 1)] + [waited_for]
        changes, surprise = [0.0] * len(growth), 0.0
        if follows and self._before:
            changes = [now - before for now, before in zip(terms, self._before[0], strict=True)]
            surprise = log - self._before[1] - sum(change * rate for change, rate in zip(changes, growth, strict=True))
        pull = 0.3 * min(max(surprise, -0.5), 0.5) / (0.5 + sum(change**2 for change in changes))
        for index, change in enumerate(changes):
            growth[index] = min(max(growth[index] + pull * change, 0), 1.5)
        self._unit.measure(seconds / 2 ** self._doublings(tokens, waited_for))
        self._before = terms, log

    def drift(self, steps: int) -> None:
        kept = (1 - DRIFT) ** steps
        self._growth = [hoped + kept * (now - hoped) for now, hoped in zip(self._growth, self._hoped, strict=True)]

    def _doublings(self, tokens: int, waited_for: bool) -> float:
        growth, octaves = self._growth, math.log2(tokens)
        whole = min(int(octaves), len(growth) - 2)
        return sum(growth[:whole]) + (octaves - whole) * growth[whole] + waited_for * growth[-1]
