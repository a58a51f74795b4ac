"""Ways to spoil a JSON value, or a file's bytes."""

import copy
import functools
import struct

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 511, 512, 4096, 65537, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, -(2**63), 10**400]
NUMBERS += [0.5, -0.0, 1.0, 1e-9, 5e-324, 3e38, 1e39, 1e308]
TEXTS = ["", " ", "\n", "a", "0", "-1", "nan", "\0", "é", "e\N{COMBINING ACUTE ACCENT}", "\N{GIRAFFE FACE}", "\ud800"]
TEXTS += ["\N{LINE SEPARATOR}", "\N{ZERO WIDTH NO-BREAK SPACE}", "\U000f0000", '"', "\\", "{", "{}", "[]", "(", "%s"]
TEXTS += ["{{ 1 }}", "{%", "<|im_end|>", "<|", "<think>", "</think>", "<tool_call>", "a" * 300, "." * 5000]


def _nested(depth, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), None)


OTHERS = [None, True, False, [], {}, [[]], [{}], [None], [""], [-1], [0, 0], {"": None}, {"type": []}, {"0": {}}]
OTHERS += [float("nan"), float("inf"), _nested(55, lambda inner: [inner]), _nested(55, lambda inner: {"a": inner})]


def odd_value(draw, like=None):
    """Often of the same type as `like`, since that gets further."""
    same = TEXTS if isinstance(like, str) else NUMBERS if type(like) in (int, float) else OTHERS
    return copy.deepcopy(draw.choice(draw.choice([same, same, NUMBERS, TEXTS, OTHERS])))


def damaged_value(draw, value, keys=()):
    """A copy with one part replaced, dropped, repeated or added. `keys` are names that a reader might look for."""
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.03:
        return odd_value(draw, value)
    value, chance = copy.copy(value), draw.random()
    key = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
    if chance < 0.1:
        del value[key]
    elif chance < 0.2 and isinstance(value, list):
        value.insert(draw.randrange(len(value)), value[key])
    elif chance < 0.3 and isinstance(value, dict):
        value[draw.choice(keys or TEXTS)] = draw.choice([odd_value(draw), value[key]])
    elif chance < 0.4:
        value[key] = odd_value(draw, value[key])
    else:
        value[key] = damaged_value(draw, value[key], keys)
    return value


def damaged_bytes(draw, data, within=None):
    """`within` is the range that is worth changing, such as a header's."""
    data, within = bytearray(data), within or range(len(data) or 1)
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, length = draw.choice(within), draw.choice([1, 2, 4, 8, 100])
        match draw.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[at : at + length] * draw.choice([1, 2000])
            case 3:
                data[at : at + length] = bytes(length)
            case 4 | 5:
                number = draw.choice([one for one in NUMBERS if type(one) is int]) % 2**64
                word = struct.pack("<Q", number)[: draw.choice([2, 4, 8])]
                at -= at % len(word) * draw.randrange(2)
                data[at : at + len(word)] = draw.choice([word, word, word[::-1]])
            case _:
                data[at : at + 1] = draw.randbytes(1)
    return bytes(data)
