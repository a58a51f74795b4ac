"""Checkpoints in which each matrix has a format of its own: FP8, NVFP4, auto-round's, and mixtures of them.

The tensors say what each matrix is. The config's lists are only for planning before there are any.
"""

import fnmatch
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from llmc.abi import GROUP
from llmc.errors import LlmcError
from llmc.quantization.awq import Awq
from llmc.quantization.compressed_tensors import CompressedTensors
from llmc.quantization.gptq import Gptq
from llmc.quantization.importer import Importer, Parts, Tensor
from llmc.quantization.quantized import Quantized
from llmc.quantization.small_floats import read_fp4, read_fp8
from llmc.weight_format import FLOAT, FP4, FP8, INTEGER_BITS, NVFP4, Dtype, MatrixFormat, WeightFormat

# What follows a module's name, after a dot or, for experts that are stored together, an underscore.
_PART = re.compile(
    r"(.+?)[._](qweight|qzeros|scales|g_idx|weight_packed|weight_shape|weight_zero_point|weight_g_idx"
    r"|weight_scale_2|weight_global_scale|weight_scale_inv|weight_scale|scale_inv)"
)
# These are for rounding activations and the KV cache, which llmc does with no stored scales, if at all.
_NOT_OF_WEIGHTS = re.compile(
    r"[._](input_scale|input_global_scale|activation_scale|[qkv]_scale|kv_scale|[kv]_zero_point)$"
)


class Rule(NamedTuple):
    """What the config says of the modules that a name, a glob or `re:PATTERN` stands for."""

    pattern: str
    format: MatrixFormat
    group_size: int = 0  # of integers; -1 is a whole row


@functools.cache
def _matcher(pattern: str) -> Callable[[str], object]:
    if not pattern.startswith("re:"):  # the module, or one that it is within, with or without a prefix
        if not set(pattern) & set("*?["):
            return lambda name: f".{pattern}." in f".{name}."
        return re.compile("|".join(fnmatch.translate(f"{a}{pattern}{b}") for a in ("", "*.") for b in ("", ".*"))).match
    try:
        return re.compile(pattern.removeprefix("re:")).match
    except re.error as error:
        raise LlmcError(f"the quantization_config has the pattern {pattern!r}, which is not valid: {error}.") from error


class _EachExpert:
    """Unpacks one expert at a time, when it is indexed."""

    def __init__(self, read: Callable[..., Quantized], parts: Sequence[Tensor], experts: int) -> None:
        arrays = (part.read() for part in parts)
        self._read, self._arrays = read, [np.resize(a, experts) if a.size == 1 else a for a in arrays]

    def __getitem__(self, expert: int) -> Quantized:
        return self._read(*(array[expert, ...] for array in self._arrays))


@dataclass(frozen=True)
class Mixed:
    name: str
    dtype: Dtype
    rules: tuple[Rule, ...]  # the first that matches holds
    block: tuple[int, ...] = ()  # rows and columns that share an FP8 scale
    gptq_version: int = 1

    def rule(self, *spellings: str) -> Rule:
        matching = (rule for rule in self.rules if any(map(_matcher(rule.pattern), spellings)))
        return next(matching, Rule("", FLOAT))

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """With each quantized module's tensors made into one, its `weight`."""
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        others = {}
        for name, tensor in tensors.items():
            if match := _PART.fullmatch(name):
                modules[match[1]][match[2]] = tensor
            elif not _NOT_OF_WEIGHTS.search(name):
                others[name] = tensor
        for module, parts in modules.items():
            name = module if module in others else f"{module}.weight"
            codes = parts.get("qweight") or parts.get("weight_packed") or others.get(name)
            if not codes:
                _damaged(module, "has scales and no weights")
            others[name] = self._integers(module, parts) if codes.dtype == "I32" else self._floats(module, codes, parts)
        if bare := next((name for name, tensor in others.items() if tensor.dtype.startswith("F8")), None):
            _damaged(bare, "has no scales")
        return others

    def _floats(self, module: str, codes: Tensor, parts: Parts) -> Tensor:
        scales = parts.get("weight_scale") or parts.get("weight_scale_inv") or parts.get("scale_inv")
        if codes.dtype not in ("F8_E4M3", "U8") or "weight_zero_point" in parts:
            kind = "floats with zero points" if "weight_zero_point" in parts else f"{codes.dtype} with scales"
            raise LlmcError(f"llmc does not implement {kind}, as {module} has. Use the model's 16-bit checkpoint.")
        if not scales or len(codes.shape) not in (2, 3):
            _damaged(module, "has no scales" if not scales else f"has the shape {list(codes.shape)}")
        *stack, rows, columns = codes.shape
        grid, inputs = scales.shape[len(stack) :], [codes, scales]
        read: Callable[..., Quantized]
        if codes.dtype == "F8_E4M3":
            format, read = FP8, functools.partial(read_fp8, block=self._block(module, rows, columns, grid))
        else:
            columns *= 2
            times, over = parts.get("weight_scale_2"), parts.get("weight_global_scale")
            format = FP4 if scales.dtype in ("U8", "F8_E8M0") else NVFP4
            if grid != (rows, columns / format.group):
                _damaged(module, f"has {list(grid)} scales for {[rows, columns]} weights")
            if format == NVFP4 and not (times or over):
                _damaged(module, "has neither weight_scale_2 nor weight_global_scale")
            inputs += filter(None, [times or over])

            def read(packed: np.ndarray, scales: np.ndarray, whole: np.ndarray = np.ones(1)) -> Quantized:  # noqa: B008
                with np.errstate(divide="ignore"):
                    return read_fp4(packed, scales, whole.astype(np.float64).reshape(-1, 1) ** (1 if times else -1))

        if stack:
            return Tensor((*stack, rows, columns), lambda: _EachExpert(read, inputs, stack[0]), format)
        return Tensor((rows, columns), lambda: read(*(part.read() for part in inputs)), format)

    def _block(self, module: str, rows: int, columns: int, grid: tuple[int, ...]) -> tuple[int, int]:
        """The weights that share a scale: the config's block if the scales fit it, or all, a row, or part of a row."""
        down, across = grid[::2] if len(grid) == 4 else (*grid, 1, 1)[:2]  # ModelOpt's are [down, 1, across, 1]
        if down * across != math.prod(grid):
            _damaged(module, f"has {list(grid)} scales for {[rows, columns]} weights")
        if self.block and (-(-rows // self.block[0]), -(-columns // self.block[1])) == (down, across):
            return self.block[0], self.block[1]
        if down not in (1, rows) or (across > 1 and (down == 1 or columns % (across * GROUP))):
            _damaged(module, f"has {list(grid)} scales for {[rows, columns]} weights")
        return rows // down, columns // across

    def _integers(self, module: str, parts: Parts) -> Tensor:
        rule, importer = self.rule(module), None
        shapes = {last: part.shape for last, part in parts.items() if len(part.shape) == 2}
        if {"qweight", "qzeros", "scales"} <= shapes.keys():
            rows, kind = shapes["scales"][1], "gptq" if shapes["qweight"][1] == shapes["scales"][1] else "awq"
            bits = 32 * shapes["qzeros"][1] // max(rows, 1)
            columns = shapes["qweight"][0] * (32 if kind == "gptq" else bits) // max(bits, 1)
        elif {"weight_packed", "weight_scale"} <= shapes.keys() and "weight_shape" in parts:
            kind, bits, (rows, columns) = "compressed", rule.format.bits, parts["weight_shape"].read().tolist()
        else:
            _damaged(module, "lacks some of the tensors that it is packed in")
        if bits not in INTEGER_BITS or not rule.group_size or (kind == "awq" and bits != 4):
            raise LlmcError(
                f"{module} is packed with {bits} bits, in a way that its config does not say or llmc lacks."
            )
        size, group = (rule.group_size if rule.group_size > 0 else None), rule.format.group
        packing = WeightFormat(name=self.name, dtype=self.dtype, default=MatrixFormat.of_bits(bits, group=group))
        if kind == "compressed":
            importer = CompressedTensors(packing, size, "weight_zero_point" not in parts)
        chosen: Importer = importer or (Awq(packing, size) if kind == "awq" else Gptq(packing, size, self.gptq_version))
        for last, shape in chosen.shapes(rows, columns, False).items():
            if shapes.get(last) != shape:
                _damaged(module, f"has a {last} of {list(parts[last].shape)}, where its config makes it {list(shape)}")
        if chosen.permutation(parts) is not None:
            raise LlmcError(f"{module} has an activation order, which llmc implements only if all matrices are alike.")
        format = MatrixFormat.of_bits(bits, chosen.has_zeros(parts), group=group)
        return Tensor((rows, columns), functools.partial(chosen.read, parts, rows, columns, False), format)


def _damaged(module: str, how: str) -> NoReturn:
    raise LlmcError(f"{module} {how}. Check that the download is whole, and that the config came with these weights.")
