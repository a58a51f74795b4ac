"""What a request gets when it meets a bug in the API process."""

import logging

from llmc.runtime.messages.request import RequestError

log = logging.getLogger("llmc")


def internal_error() -> RequestError:
    """Log the exception being handled, and return a 500 that gives none of its details away."""
    log.exception("A request met a bug in llmc.")
    return RequestError("Internal error. The server's log has the details.", status=500)
