"""The kinds of argument that signatures.py declares, and how keywords become a kernel's list of arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmc.abi import Record


@dataclass(frozen=True)
class In:
    """A dense, row-major array on the device.

    `element` is f32, i32, u8, u32, u64 or a Record; or `act`, `stored` or `any`, which reach C++ as void.
    `shape` names its axes, such as "tokens, width". The kernel gets each name as an int; `_` is an axis without one.
    """

    element: str | Record
    shape: str = ""
    optional: bool = False  # null if left out, and then its axes are 0

    @property
    def axes(self) -> list[str]:
        return self.shape.replace(",", " ").split()


class InOut(In):
    """State that outlives the call, such as a cache. Calls that use the same buffer keep their order."""


class Out(In):
    """The result. It starts on 64 bytes and overlaps no input. If it is empty, the kernel is not called."""


class Scratch:
    """Memory that the kernel may use until it returns. Each back end's __init__.py says how much."""


class Derived:
    """An int that no caller gives: common/dispatch.cc works it out."""


class Choice:
    """A C++ enum, which Python gives by name. The first is the default."""

    def __init__(self, name: str, *options: str) -> None:
        self.name, self.options = name, options


class Struct:
    """Arguments that belong together. Python gives them as a dict, or leaves them all out.

    A number is declared by its type (`int`, `float` or `bool`), or by its default.
    """

    def __init__(self, name: str, methods: str = "", /, **arguments: Any) -> None:
        """`methods` are declared in the C++ struct, and defined in common/backend.h."""
        self.name, self.methods, self.arguments = name, methods, arguments

    def bind(self, values: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """(declaration, value) for each argument but the result, in the order in which the library takes them."""
        given = {key: kind for key, kind in self.arguments.items() if not isinstance(kind, Out | Derived)}
        if unknown := values.keys() - given.keys():
            raise TypeError(f"{self.name} has no argument {min(unknown)}")
        for key, kind in given.items():
            value = values.get(key)
            if isinstance(kind, Struct):
                yield from kind.bind(value or {})
            elif isinstance(kind, Choice):
                yield kind, kind.options.index(value or kind.options[0])
            elif isinstance(kind, int | float):
                yield kind, kind if value is None else type(kind)(value)
            elif value is None and not (isinstance(kind, In) and kind.optional):
                raise TypeError(f"{self.name} needs the argument {key}")
            else:
                yield kind, kind(value) if isinstance(kind, type) else value


class Op(Struct):
    """The export `llmc_<symbol>`. Written by hand, it is `void <symbol>(const <Symbol>&)` in each back end."""

    def __init__(self, symbol: str, /, **arguments: Any) -> None:
        super().__init__(symbol.title().replace("_", ""), **arguments)
        self.symbol = symbol
