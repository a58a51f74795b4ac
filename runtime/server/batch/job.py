"""Which lines of a batch still need a row in its output. The output is the only record of what is done.

A row's id is made from the model and its line, so a later run can tell which line it answers, even if lines have been
added or moved. The ids are kept in a temporary database on disk, so memory does not grow with the file.
"""

import contextlib
import fcntl
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from llmc.errors import LlmcError
from llmc.files import replacing
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.batch.lines import Line, Request, custom_id, read_lines, request_in
from llmc.runtime.server.protocol import Json, dumps

_ROW_START = b'{"id":"batch_req_'
_CURED_BY_FLAGS = ("context_length_exceeded", "model_not_found")  # errors' codes


class _Response(BaseModel):
    status_code: int


class _Error(BaseModel):
    code: str
    message: str


class _Row(BaseModel):
    """What is read back of one."""

    id: str = Field(pattern="^batch_req_")
    custom_id: str | int | None
    response: _Response
    error: _Error | None


class Task(NamedTuple):
    id: str
    custom_id: str | int | None
    number: int  # of its line
    request: Request | RequestError


class Job:
    """Opening it checks both files, and mends an output whose last row was cut short."""

    def __init__(self, source: Path, output: Path, model: str) -> None:
        self._source, self._path = source, output
        self.total = self.done = self.errors = 0  # lines; those that have a row; and those whose row is an error
        with contextlib.ExitStack() as stack, self._explained():
            self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._list_lines(model)
            self._output = stack.enter_context(self._locked())
            if not self._keep_rows(None):
                with replacing(output.resolve()) as partial, partial.open("wb") as copy:
                    self._keep_rows(copy)
                self._output = stack.enter_context(self._locked())
            self.close = stack.pop_all().close

    def tasks(self) -> Iterator[Task]:
        for line in read_lines(self._source):
            query = "SELECT id, first, done FROM lines WHERE number = ? AND digest = ?"
            if not (found := self._index.execute(query, (line.number, line.digest)).fetchone()):
                raise LlmcError(f"{self._source} changed during the run, at line {line.number}. Run the command again.")
            id, first, done = found
            if done:
                continue
            name, request = custom_id(line), _request_or_error(line)
            if first != line.number:  # its row must not have the custom_id, which is the first line's
                name, request = None, RequestError(f"custom_id: {name!r} is that of line {first}.", "custom_id")
            yield Task(id, name, line.number, request)

    def record(self, task: Task, status: int, body: Json) -> None:
        error = None
        if status != 200:
            code = body["error"].get("code") or body["error"]["type"]
            error = {"code": code, "message": f"Line {task.number}: {body['error']['message']}"}
        response = {"status_code": status, "request_id": body.get("id", task.id), "body": body}
        row = {"id": task.id, "custom_id": task.custom_id, "response": response, "error": error}
        with self._explained():
            self._output.write(f"{dumps(row)}\n".encode())
            self._output.flush()
        self.done, self.errors = self.done + 1, self.errors + (status != 200)

    def _list_lines(self, model: str) -> None:
        execute = self._index.execute
        execute("PRAGMA cache_size = -512")  # KiB
        execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, digest, id UNIQUE, first, done)")
        execute("CREATE TABLE names (name PRIMARY KEY, first) WITHOUT ROWID")
        fault: str | None = "It is empty."
        for line in read_lines(self._source):
            first, name = line.number, custom_id(line)
            if name is not None:
                execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (str(name), first))
                (first,) = execute("SELECT first FROM names WHERE name = ?", (str(name),)).fetchone()
            # Only its place tells a line without a custom_id of its own from another like it.
            place = None if name is not None and first == line.number else line.number
            id = "batch_req_" + hashlib.sha256(repr((model, line.digest, place)).encode()).hexdigest()[:32]
            execute("INSERT INTO lines VALUES (?, ?, ?, ?, 0)", (line.number, line.digest, id, first))
            if fault and not isinstance(request := _request_or_error(line), RequestError):
                fault = None
            elif fault and not self.total:
                fault = f"Line {line.number}: {request}"
            self.total += 1
        if fault:
            raise LlmcError(
                f"{self._source} has no request. {fault}\n"
                'Each line should be like {"custom_id": "1", "url": "/v1/chat/completions", "body": {...}}.'
            )

    def _locked(self) -> IO[bytes]:
        if self._path.exists() and not self._path.is_file():
            raise LlmcError(f"{self._path} is not a file. Give -o one, from which an interrupted run can go on.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise LlmcError(f"another llmc run_batch is writing {self._path}.") from None
        return file

    def _keep_rows(self, copy: IO[bytes] | None) -> bool:
        """Marks the lines whose rows stand, copies those rows, and says whether all of them do.

        An error's row goes if it may not happen again, or if its line has been changed or moved. No answer ever goes.
        """
        self._output.seek(0)
        self._index.execute("UPDATE lines SET done = 0")
        self.done, self.errors, whole = 0, 0, True
        for number, text in enumerate(self._output, 1):
            whole = whole and text.endswith(b"\n")
            text = text.rstrip(b"\0")  # as a loss of power can leave them
            try:
                row = _Row.model_validate_json(text)
            except ValidationError:
                if text.strip() and (text.endswith(b"\n") or not _ROW_START.startswith(text[: len(_ROW_START)])):
                    raise self._foreign(f"line {number} is not a result") from None
                whole = False  # it was being written when the run ended
                continue
            if self._stands(row):
                self._index.execute("UPDATE lines SET done = 1 WHERE id = ?", (row.id,))
                self.done, self.errors = self.done + 1, self.errors + bool(row.error)
                if copy:
                    copy.write(text.rstrip() + b"\n")
            elif row.error:
                whole = False
            else:
                raise self._foreign(f"its result for {row.custom_id!r} is for another request or model")
        return whole

    def _stands(self, row: _Row) -> bool:
        found = self._index.execute("SELECT number FROM lines WHERE id = ? AND NOT done", (row.id,)).fetchone()
        if not (found and row.error):
            return bool(found)
        may_pass = row.response.status_code >= 500 or row.error.code in _CURED_BY_FLAGS
        return not may_pass and row.error.message.startswith(f"Line {found[0]}: ")

    def _foreign(self, reason: str) -> LlmcError:
        return LlmcError(
            f"{self._path} is not the output of this batch: {reason}.\nGive another -o, or delete that file."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LlmcError(f"cannot write {self._path}: {error.strerror}.") from error
        except sqlite3.Error as error:
            raise LlmcError(f"cannot list the batch in a temporary file: {error}. TMPDIR chooses where.") from error


def _request_or_error(line: Line) -> Request | RequestError:
    try:
        return request_in(line)
    except RequestError as error:
        return error.with_traceback(None)
