"""`llmc chat`."""

import contextlib
import os
import select
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmc.cli import mlc_flags
from llmc.cli.chat_options import chat_options
from llmc.cli.options import model_options
from llmc.errors import LlmcError

if TYPE_CHECKING:
    from llmc.runtime.llm import LLM

SETTINGS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "max_tokens": int,
    "seed": int,
    "stop": lambda text: text.split(","),
    "reasoning_effort": str,
    "thinking_token_budget": int,
}
HELP = f"""/help          show this
/image PATH    add an image to the next message
/reset         start a new conversation
/set k=v;k=v   set {", ".join(SETTINGS)}
/stats         show the last answer's speed
/exit          leave (or Ctrl-D). Ctrl-C stops an answer."""
PASTE_SECONDS = 0.02  # nobody types a line sooner after the last
# A model's text must not drive the terminal, so control characters other than tab and newline are dropped.
PRINTABLE = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n")


def parse_settings(text: str) -> dict[str, Any]:
    from llmc.runtime.frontend.requests import ConversationRequest
    from llmc.runtime.frontend.validation import parse_request

    settings = {}
    for item in filter(str.strip, text.split(";")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in SETTINGS:
            raise LlmcError(f"there is no setting {key!r}. Choose from {', '.join(SETTINGS)}.")
        try:
            settings[key] = SETTINGS[key](value)  # type: ignore[operator]
        except ValueError:
            raise LlmcError(f"{key} cannot be {value!r}.") from None
    parse_request(ConversationRequest, settings)
    return settings


class Session:
    def __init__(self, llm: "LLM", system: str | None, settings: dict[str, Any]) -> None:
        self._llm, self._settings = llm, settings
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # parts of the next message
        self._stats = "There is no answer yet."

    def handle(self, line: str) -> None:
        word, _, rest = line.strip().partition(" ")
        if word == "/help":
            click.echo(HELP)
        elif word == "/image":
            self.add_image(rest.strip())
        elif word == "/reset":
            self._turns.clear()
            self._images.clear()
        elif word == "/set":
            self._settings |= parse_settings(rest)
        elif word in ("/stats", "/metrics"):
            click.echo(self._stats)
        elif word.startswith("/") and word[1:].isalpha():
            raise LlmcError(f"there is no command {word}. /help lists them.")
        elif word:
            self.answer(line)

    def add_image(self, typed: str) -> None:
        """It is read now, so that an error shows at once, and later turns do not depend on the file."""
        if not self._llm.takes_images:
            raise LlmcError("this model takes only text. InternVL and SmolVLM take images.")
        if not typed:
            raise LlmcError("give the image's path, as in /image photo.jpg.")
        from llmc.runtime.frontend.images.decoding import ImageSource

        path = Path(typed)
        with contextlib.suppress(ValueError):  # a terminal quotes the name of a file that is dropped on it
            if not os.path.exists(typed) and len(words := shlex.split(typed)) == 1:
                path = Path(words[0])
        self._images.append({"type": "image", "image": ImageSource(path, "the image").decode()})

    def answer(self, question: str) -> None:
        from llmc.runtime.messages.request import RequestError

        images, self._images = self._images, []
        turns = [*self._turns, {"role": "user", "content": [*images, {"type": "text", "text": question}]}]
        while True:
            try:
                stream = self._llm.stream(self._system + turns, **self._settings)
                break
            except RequestError as error:
                if error.code not in ("context_length_exceeded", "too_many_images") or len(turns) == 1:
                    raise
                del turns[:2]
                click.echo("(The oldest exchange no longer fits, and is forgotten.)", err=True)
        text, reasoning, asked, arrivals = "", "", time.perf_counter(), []
        try:
            for delta in stream:
                arrivals.append(time.perf_counter())
                if delta.reasoning:  # on standard error, so that a pipe gets only the answer
                    click.secho(delta.reasoning.translate(PRINTABLE), nl=False, err=True, dim=True)
                reasoning += delta.reasoning
                if reasoning and delta.text and not text:
                    click.echo("\n", err=True)
                text += delta.text
                click.echo(delta.text.translate(PRINTABLE), nl=False)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        finally:
            click.echo()
        self._turns = [*turns, {"role": "assistant", "content": text, "reasoning": reasoning or None}]
        if len(arrivals) > 1:
            rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
            self._stats = f"{len(arrivals)} tokens: the first after {arrivals[0] - asked:.2f} s, then {rate:.1f} tok/s"


def _typed_message() -> str:
    """Where the terminal does not mark a paste, lines that arrive together are one message."""
    typed_ahead = select.select([sys.stdin], [], [], 0)[0]  # during the last answer, and so perhaps one by one
    lines = [input(">>> ")]
    while not typed_ahead and select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
        lines.append(input())
    return "\n".join(lines)


@click.command("chat", cls=mlc_flags.Abbreviable, short_help="Talk to a model in the terminal.")
@model_options
@chat_options
@click.option("--system", help="A system message to start the conversation with.")
@click.option("--image", "images", multiple=True, metavar="PATH", help="An image for the first message; repeatable.")
@click.option("--prompt", help="Print the answer to this, and exit.")
@click.option("--set", "settings", default="", metavar="K=V;K=V", help=f"Any of {', '.join(SETTINGS)}.")
def command(system: str | None, images: tuple[str, ...], prompt: str | None, settings: str, **model: Any) -> None:
    """Talk to MODEL. Whatever has not been converted or compiled yet is built first, once.

    \b
    Examples:
      llmc chat HuggingFaceTB/SmolLM2-135M-Instruct
      llmc chat dist/smol --prompt "What is the capital of France?" --set "temperature=0"
    """
    from llmc.runtime.llm import LLM

    options, interactive = parse_settings(settings), sys.stdin.isatty()
    with LLM(**model) as llm:
        session = Session(llm, system, options)
        for image in images:
            session.add_image(image)
        if prompt is not None:
            return session.answer(prompt)
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # importing it gives `input` line editing and history

                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste then waits for Enter
            click.echo("Type a message, or /help.")
        while True:
            try:
                line = _typed_message() if interactive else input()
            except EOFError:
                return
            if line.strip() in ("/exit", "/quit"):
                return
            try:
                session.handle(line)
            except LlmcError as error:
                if not interactive:
                    raise
                click.echo(f"Error: {error}", err=True)
