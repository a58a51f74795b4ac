"""The error that reaches users."""

import contextlib
from collections.abc import Callable, Iterator

# When llmc runs one of its own commands, this names a file for the message, so that the parent can raise it.
ERROR_FILE_VARIABLE = "LLMC_ERROR_FILE"


class LlmcError(Exception):
    """A fault the user can mend. The message is a line or two naming the cause and the remedy."""


@contextlib.contextmanager
def explained(message: Callable[[BaseException], str]) -> Iterator[None]:
    """For calls of `tokenizers`, which raises plain Exception, and whose panics are not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise LlmcError(message(error)) from error
