"""`llmc models`, and pasting into `llmc chat`."""

import os
import pty
import subprocess
import sys

import pytest

from tests.commands import llmc

# The real prompt and loop, with an answer that shows what the message was.
CHAT = """
import contextlib, llmc.runtime.llm
from llmc.cli import chat, main
llmc.runtime.llm.LLM = lambda **_: contextlib.nullcontext()
chat.Session.answer = lambda self, question: print("message", ascii(question))
main(["chat", "m"])
"""


def test_models_lists_families_formats_and_syntaxes():
    words = set(llmc("models").stdout.replace(",", " ").split())
    assert {"qwen3_5_moe", "gemma4", "smolvlm", "bert", "awq", "Q4_K", "auto_cal", "harmony", "think"} <= words


@pytest.mark.parametrize(
    "keys", [b"\x1b[200~One.\r\rTwo.\r\x1b[201~Why?\r", b"One.\r\rTwo.\rWhy?\r"], ids=["marked", "bare"]
)
def test_a_pasted_paragraph_is_one_message(keys):
    ours, theirs = pty.openpty()

    def read_until(end):
        seen = b""
        while end not in seen:
            seen += os.read(ours, 4096)
        return seen

    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen([sys.executable, "-c", CHAT], **terminal) as chat:
        os.close(theirs)
        try:
            read_until(b">>> ")
            os.write(ours, keys)
            assert rb"message 'One.\n\nTwo.\nWhy?'" in read_until(b"'\r\n")
        finally:
            chat.kill()
            os.close(ours)
