"""One budget for the memory that all requests take in this process, from their first byte in to their last byte out."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmc.runtime.messages.request import RequestError

BUDGET_BYTES = 1 << 30
SMALL_CLAIM_BYTES = 16 << 20
RESERVE_BYTES = 256 << 20  # more, for small claims. The smaller one is, the more of this it may use.
HEADROOM_BYTES = 256 << 20  # more again, for answers under way, so that arriving requests cannot end them
PIECE_BYTES = 256 << 10  # of a reply, that are handed to a connection at once


class Budget:
    """For the event loop's thread only."""

    def __init__(self) -> None:
        self.held = 0  # bytes

    def around(self, app: ASGIApp) -> ASGIApp:
        """Gives each request a `Claim`, as `scope["claim"]`, that lasts until its client has taken the reply."""

        async def budgeted(scope: Scope, receive: Receive, send: Send) -> None:
            claim = scope["claim"] = Claim(self)

            async def send_in_pieces(message: Message) -> None:
                """`send` waits for a slow client only between messages, and copies each into a buffer of its own."""
                if len(body := message.get("body", b"")) <= PIECE_BYTES:
                    return await send(message)
                claim.set(max(claim.size, len(body)))
                for start in range(0, len(body), PIECE_BYTES):
                    more = message.get("more_body", False) or start + PIECE_BYTES < len(body)
                    await send({**message, "body": bytes(body[start : start + PIECE_BYTES]), "more_body": more})

            try:
                await app(scope, receive, send_in_pieces)
            finally:
                claim.set(0)

        return budgeted


class Claim:
    """One request's share of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def check(self, size: int, *, answering: bool = False) -> None:
        """Raise if it may not grow to `size` bytes."""
        if size > BUDGET_BYTES:
            raise RequestError(
                f"The request and its reply would take {size >> 20} MiB, and the limit is {BUDGET_BYTES >> 20}. "
                "Ask for fewer prompts, choices or logprobs."
            )
        reserve = RESERVE_BYTES * max(0, 1 - size / SMALL_CLAIM_BYTES)
        limit = BUDGET_BYTES + (RESERVE_BYTES + HEADROOM_BYTES if answering else reserve)
        if size > self.size and self._budget.held + size - self.size > limit:
            message = f"The requests in flight have used up their budget of memory, {BUDGET_BYTES >> 20} MiB."
            raise RequestError(f"{message} Retry shortly.", status=429, code="queue_full")

    def resize(self, size: int, *, answering: bool = False) -> None:
        self.check(size, answering=answering)
        self.set(size)

    def set(self, size: int) -> None:
        """With no check, for memory that is taken already."""
        self._budget.held += size - self.size
        self.size = size
