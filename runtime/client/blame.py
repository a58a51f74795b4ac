"""Which request, if any, brought the engine down."""

import re
from collections.abc import Iterable

from llmc.runtime.client.request_state import RequestState
from llmc.runtime.messages.request import RequestError

# A request cannot send a signal or cut a link. It could still use up the memory, and so bring on a SIGKILL each time it
# runs. These failures therefore count a little, and such a request is dropped before the server would give up.
FROM_OUTSIDE = re.compile(r"killed by SIG(KILL|HUP)|\) is stopped|its host \S+ left|ncclCommGetAsyncError")
OUTSIDE_WEIGHT, CRASH_WEIGHT, GUILTY = 1, 2, 4
ISOLATED_TOKENS = 3  # enough to repeat the step that failed, which can be two ahead of the last token received


def assign_blame(states: Iterable[RequestState], isolated: RequestState | None, cause: str) -> RequestError | None:
    """Suspect all that had reached the model. Returns the error for the isolated one, if it is guilty."""
    outside = bool(FROM_OUTSIDE.search(cause))
    for state in states:
        if state.reached_model:
            if len(state.output) >= state.suspected_at + ISOLATED_TOKENS:  # it has since got on, in another replica
                state.suspicion = 0
            state.suspicion += OUTSIDE_WEIGHT if outside else CRASH_WEIGHT
            state.suspected_at = len(state.output)
    if not (isolated and isolated.reached_model and isolated.suspicion >= GUILTY):
        return None
    if outside:
        return RequestError("The engine was lost each time that this request ran, so it was dropped.", status=500)
    return RequestError("This request brought the engine down twice, so it was dropped.", status=500)
