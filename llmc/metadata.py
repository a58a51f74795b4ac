"""What a model library says about itself. It is JSON in an ELF section, so it is read without running the library."""

import itertools
import json
import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from llmc.abi import LORA_LINE, journal_floats
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.files import Frozen, parse
from llmc.heads import HeadsConfig
from llmc.targets import Target
from llmc.vision import PREFIX
from llmc.weight_format import FLOAT, MatrixFormat

SECTION = ".llmc_metadata"
INTERFACE_VERSION = 2  # of the library's functions and this record; the runtime takes only its own
ALIGNMENT = 256  # bytes, of everything placed in an arena
FP8 = "float8_e4m3fn"
ITEM_BYTES = {"uint8": 1, FP8: 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
SIZE_FIELDS = ("context_window_size", "prefill_chunk_size", "max_batch_size", "tensor_parallel_shards")
KV_CACHE_DTYPE = "kv_cache_dtype"  # an override that no config has: `auto` or `fp8`
ACTIVATION_DTYPE = "activation_dtype"  # likewise: `auto` or `int8`
DTYPE_KEYS = (KV_CACHE_DTYPE, ACTIVATION_DTYPE)
COMPILE_KEYS = (*SIZE_FIELDS, *DTYPE_KEYS, "max_lora_rank")
PADDING = -1


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Run(NamedTuple):
    """`length` neighbouring indices of a stored axis, or as many zeros if `start` is PADDING."""

    start: int
    length: int


Split = tuple[tuple[Run, ...], ...]  # the runs that each rank holds; they add up to the same length on all


def split_length(split: Split) -> int:
    return sum(run.length for run in split[0])


class Parameter(Frozen):
    """One argument of the library's functions, and how a rank makes it from the stored weights."""

    name: str  # in the weights file; a matrix is several tensors under this prefix
    kind: Literal["matrix", "vector", "permutation", "constant", "int8_copy"]  # a copy directly follows its matrix
    shape: tuple[int, ...]  # on a rank; a matrix is uint8 [strips, bytes of a strip]
    dtype: str
    stored_shape: tuple[int, ...] = ()  # in weights, not codes
    experts: int = 0  # if not 0, `shape` holds so many in turn; the stored shape and the splits are those of one
    last_expert: str = ""  # the name of the last of those matrices, if it is stored apart
    rows: Split = ()  # of the first axis
    columns: Split = ()  # of a matrix; they start at multiples of 32
    gated: bool = False  # the two halves of the rows alternate, 16 at a time
    format: MatrixFormat = FLOAT  # of a matrix
    inputs: tuple[Run, ...] = ()  # of a permutation: where the stored inputs lie in the row that it indexes
    values: tuple[float, ...] = ()  # of a constant
    factor: float = 1.0  # a vector is multiplied by it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def as_stored(self) -> list["Parameter"]:
        """Its consecutive parts that each have one name in the weights file."""
        if not self.last_expert:
            return [self]
        strips, strip_bytes, others = self.shape[0] // self.experts, self.shape[1], self.experts - 1
        first = {"experts": others, "shape": (others * strips, strip_bytes)}
        last = {"name": self.last_expert, "experts": 0, "shape": (strips, strip_bytes)}
        return [self.model_copy(update={**part, "last_expert": ""}) for part in (first, last)]


def flatten(value: Any, name: str = "") -> dict[str, Any]:
    """Nested dicts as one, by dotted name."""
    if not isinstance(value, dict):
        return {name.lstrip("."): value}
    return {key: leaf for part, inner in value.items() for key, leaf in flatten(inner, f"{name}.{part}").items()}


def fingerprint(config: ModelConfig | HeadsConfig) -> dict[str, Any]:
    """The fields of a config that shape its library, by dotted name."""
    fields = {"architecture", "quantization", "tokenizer_size", *SIZE_FIELDS}
    fields |= {"heads", "layers", "hidden_size", "vocab_size"}
    dumped = config.model_dump(mode="json", include=fields)
    if isinstance(config, ModelConfig) and config.vision:
        dumped["vision"] = config.vision.encoder.model_dump(mode="json")
    if isinstance(config, ModelConfig) and config.pooling:
        dumped["pooling"] = config.pooling.mode
    return flatten(dumped)


class CacheGroup(Frozen):
    """Layers whose pages are alike and are kept for as long. On a rank it is one tensor: [layers, pages, *shape].

    A page of the kind `state` is a slot: all that recurrent layers keep of one sequence, however long.
    """

    kind: Literal["full", "window", "state"]
    layers: tuple[int, ...]
    shape: tuple[int, ...]  # of one layer's page on a rank
    dtype: str
    window: int = 0  # tokens; a page that lies wholly behind it is freed
    state_dims: tuple[int, int] = (0, 0)  # of a head's keys and values in a state, whose shape is [heads, floats]

    @property
    def page_bytes(self) -> int:
        return len(self.layers) * math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def journal_shape(self, tokens: int) -> tuple[int, ...]:
        """Of a state group's journal, for so many tokens in a step with drafts."""
        return len(self.layers), tokens, self.shape[0], journal_floats(*self.state_dims)


def page_tables(groups: Sequence[CacheGroup]) -> list[int]:
    """The page table that each group goes by. Full groups share table 0, each window has its own, and states share
    the last."""
    shared, numbers = {"full": 0, "state": 1 + sum(group.kind == "window" for group in groups)}, itertools.count(1)
    return [next(numbers) if group.kind == "window" else shared[group.kind] for group in groups]


class EncoderSizes(Frozen):
    """Of the function `encode`, which turns a tile into embeddings."""

    tile_size: int  # pixels across
    tile_tokens: int
    cache_shape: tuple[int, ...]  # of the keys and values that its layers use in turn
    workspace_bytes: int = 0  # after those of the other functions


class LoraMatrix(Frozen):
    """A matrix's block in an adapter's slot."""

    name: str
    line: int  # where it starts
    lines: int
    segments: int
    inputs: Split  # the stored columns that a row of its input has


class LoraLayout(Frozen):
    rank: int  # the largest that an adapter can have
    matrices: tuple[LoraMatrix, ...]

    @property
    def slot_bytes(self) -> int:
        return LORA_LINE * sum(matrix.lines for matrix in self.matrices)


class Metadata(Frozen):
    interface_version: int = INTERFACE_VERSION
    tvm_version: str
    kernel_signatures: str = ""  # a digest. Medusa heads call their model's kernels, so the two must have the same.
    target: Target
    fingerprint: dict[str, Any]  # of the config before `overrides`
    overrides: dict[str, int]  # of SIZE_FIELDS; see also `dtype_overrides`

    parameters: tuple[Parameter, ...]
    dtype: str  # of scales and unquantized matrices
    cache_groups: tuple[CacheGroup, ...] = ()
    shared_kv: bool = False  # `step` takes the inputs for layers that read the caches of earlier ones
    hidden_size: int
    logit_stride: int  # the vocabulary with its padding
    sample_rows: int  # the most rows in one call of `logits` or `sample`
    workspace_bytes: int  # every intermediate tensor of `step`, at the largest chunk
    logits_bytes: int  # likewise for the other functions; the workspace argument holds both
    scratch_bytes: int
    padding_share: float  # of the matrices' bytes over all ranks, which sharding spends on zeros and copies
    captured: tuple[str, ...] = ()  # the activations that `step` returns after the hidden states
    heads: int = 0  # in a library of Medusa heads, which has no cache and no kernels; each has as many parameters
    encoder: EncoderSizes | None = None
    pooled: bool = False  # `step` gives a vector for each sequence, and is the only function
    whole_prompts: bool = False  # see ModelConfig
    lora: LoraLayout | None = None  # with it, `step` takes the adapters' slots last

    def size(self, field: str) -> int:
        """One of SIZE_FIELDS, as compiled."""
        return int(self.overrides.get(field, self.fingerprint[field]))

    @property
    def weight_bytes(self) -> int:
        return sum(round_up(parameter.nbytes, ALIGNMENT) for parameter in self.parameters)

    @property
    def encoder_weight_bytes(self) -> int:
        """The part of `weight_bytes` that is a vision encoder's."""
        return sum(round_up(p.nbytes, ALIGNMENT) for p in self.parameters if p.name.startswith(PREFIX))

    @property
    def int8_copy_bytes(self) -> int:
        """The part of `weight_bytes` that 8-bit activations add."""
        return sum(round_up(p.nbytes, ALIGNMENT) for p in self.parameters if p.kind == "int8_copy")

    @property
    def dtype_overrides(self) -> dict[str, str]:
        """DTYPE_KEYS, as compiled."""
        return {
            KV_CACHE_DTYPE: "fp8" if self.kv_dtype == FP8 else "auto",
            ACTIVATION_DTYPE: "int8" if self.int8_copy_bytes else "auto",
        }

    @property
    def state_groups(self) -> list[CacheGroup]:
        return [group for group in self.cache_groups if group.kind == "state"]

    @property
    def kv_dtype(self) -> str:
        return next(group.dtype for group in self.cache_groups if group.kind != "state")

    @property
    def cache_layers(self) -> int:
        return sum(len(group.layers) for group in self.cache_groups)


class Recipe(Frozen):
    """The fields of Metadata that every interface version has. They are enough to build the library again."""

    interface_version: int
    target: Target
    fingerprint: dict[str, Any]
    overrides: dict[str, int]


class OlderLibraryError(LlmcError):
    """An earlier release built the library, so this one cannot run it."""

    def __init__(self, message: str, recipe: Recipe) -> None:
        super().__init__(message)
        self.recipe = recipe


def read_metadata(library: Path) -> Metadata:
    again = "Build it with `llmc compile`."
    try:
        with library.open("rb") as file:
            fields = json.loads(_section(file, SECTION))
        version = fields.get("interface_version")
    except FileNotFoundError as error:
        raise LlmcError(f"the model library {library} is missing. {again}") from error
    except OSError as error:
        raise LlmcError(f"cannot read the model library {library}: {error.strerror}.") from error
    except (ValueError, LookupError, AttributeError, struct.error) as error:
        raise LlmcError(f"{library} is not a whole llmc model library. {again}") from error
    if version != INTERFACE_VERSION:
        message = (
            f"{library} has library interface {version}, and this llmc runs {INTERFACE_VERSION}. "
            "Run `llmc compile` again; the weights and config stay as they are."
        )
        if version in range(1, INTERFACE_VERSION):
            raise OlderLibraryError(
                message, parse(Recipe, {key: fields.get(key) for key in Recipe.model_fields}, library)
            )
        raise LlmcError(message)
    return parse(Metadata, fields, library)


def _section(file: BinaryIO, name: str) -> bytes:
    """A section of a 64-bit little-endian ELF file."""
    header = file.read(64)
    if header[:6] != b"\x7fELF\x02\x01":
        raise ValueError("not ELF")
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", header, 0x28)
    if table > (size := file.seek(0, os.SEEK_END)):
        raise ValueError("the table of sections lies past the end")
    file.seek(table)
    entries = [struct.unpack_from("<I20xQQ", file.read(entry_size)) for _ in range(count)]

    def content(entry: tuple[int, ...]) -> bytes:
        if entry[1] + entry[2] > size:
            raise ValueError("a section lies past the end")
        file.seek(entry[1])
        return file.read(entry[2])

    names = content(entries[names_index])
    return content({names[entry[0] :].partition(b"\0")[0]: entry for entry in entries}[name.encode()])
