"""Llama 3's calls, at the answer's start and joined by semicolons: {"name": "f", "parameters": {"s": "x"}}"""

from llmc.runtime.frontend.parsers.calls import Calls
from llmc.runtime.frontend.parsers.object_format import ObjectFormat
from llmc.runtime.frontend.parsers.reader import Reader, Reading


class Llama3(ObjectFormat):
    signs = ("ipython",)  # the role of a tool's result
    head = '{"name": "NAME", "parameters": '
    separator = "; "
    after_text = False
    needs_arguments = True

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        if not calls.enforced:
            yield from reader.skip("<|python_tag|>")  # where a tokenizer has no such token, and spells it out
        yield from super().read(reader, calls)
        yield from reader.skip(";")
