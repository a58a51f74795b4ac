"""What a library and the runtime must agree on: sizes, records, and the inputs of a step.

The kernels get the sizes and records from a header that is generated from this file. A change to any of it needs a
new INTERFACE_VERSION.
"""

import operator
import struct
from typing import NamedTuple

PAGE_TOKENS = 16
STRIP_ROWS = 32  # a packed matrix has whole strips of rows ...
COLUMN_TILE = 64  # ... and whole tiles of columns
GROUP = 32  # weights to a scale in most formats, and twice that of the others
CODINGS = ("integer", "fp4", "nl4", "fp8")  # what a matrix's codes stand for; see llmc/weight_format.py
MAX_EXPERTS = 512  # in a layer
MAX_TOP_K = 32  # experts to a token
CONV_TAPS = 4  # tokens that a recurrent layer's convolution sees
MAX_TOP_LOGPROBS = 20
MAX_DRAFTING_SEQUENCES = 32  # a larger batch has no draft tokens
LORA_TOKENS = 16  # in a group, which shares an adapter
LORA_RANKS = 16  # a library's LoRA rank is a multiple of it
LORA_ROWS = 8  # neighbouring rows of a fused matrix that share an adapter's A
LORA_LINE = 256  # bytes; the unit of places in an adapter's slot
MAX_LORA_RANK = 256
MAX_LORA_SEGMENTS = 4  # modules of a checkpoint that one matrix can fuse, each with an A of its own
MAX_LORA_SLOTS = 256
ROTATED_COLUMNS = 256  # that one Hadamard transform mixes; a matrix's INT8 copy has a multiple of it ...
MAX_INT8_COLUMNS = 65536  # ... up to this
# In a step, for 8-bit activations. With fewer, reading twice the bytes costs more than the faster arithmetic saves.
MIN_INT8_TOKENS = 65
IN_PROMPT = 1 << 31  # set in a token's penalty count if the prompt has the token

KERNEL_CONSTANTS = {
    "kPageTokens": PAGE_TOKENS,
    "kStripRows": STRIP_ROWS,
    "kColumnTile": COLUMN_TILE,
    "kGroup": GROUP,
    "kMaxExperts": MAX_EXPERTS,
    "kMaxTopK": MAX_TOP_K,
    "kConvTaps": CONV_TAPS,
    "kMaxTopLogprobs": MAX_TOP_LOGPROBS,
    "kInPrompt": IN_PROMPT,
    "kRotatedColumns": ROTATED_COLUMNS,
    "kMaxInt8Columns": MAX_INT8_COLUMNS,
    "kMinInt8Tokens": MIN_INT8_TOKENS,
    "kLoraTokens": LORA_TOKENS,
    "kLoraRanks": LORA_RANKS,
    "kLoraRows": LORA_ROWS,
    "kLoraLine": LORA_LINE,
    "kMaxLoraRank": MAX_LORA_RANK,
    "kMaxLoraSegments": MAX_LORA_SEGMENTS,
}
_CODES = {"i32": "i", "u32": "I", "f32": "f"}


class Repeated(NamedTuple):
    """An array inside a record. Python gives and gets it as bytes."""

    element: "str | Record"
    length: int


class Record:
    """A C struct of 32-bit words, which Python packs by keyword."""

    def __init__(self, name: str, /, **fields: str | Repeated) -> None:
        self.name, self.fields = name, fields
        self.word_of: dict[str, int] = {}  # where each field starts
        self.words, codes = 0, "<"
        for key, kind in fields.items():
            self.word_of[key] = self.words
            if isinstance(kind, str):
                words, code = 1, _CODES[kind]
            else:
                words = kind.length * (kind.element.words if isinstance(kind.element, Record) else 1)
                code = f"{4 * words}s"
            self.words, codes = self.words + words, codes + code
        self.struct = struct.Struct(codes)
        self._in_order = operator.itemgetter(*fields)

    def pack(self, **values: float | bytes) -> bytes:
        return self.struct.pack(*self._in_order(values))


SEQUENCE = Record(
    "Sequence",
    first_token="i32",  # where its new tokens start in the step
    count="i32",  # how many there are; 0 marks padding
    length="i32",  # cached and new tokens together
    first_page="i32",  # where its page table starts in the step's tail
)
# How one row of logits is to be sampled or scored. SamplingParams gives the order of the filters.
SAMPLE_ROW = Record(
    "SampleRow",
    seq_index="i32",  # if not negative, sample a token for this sequence
    target="i32",  # else if not negative, score this token; else the row is padding
    key=Repeated("u32", 2),  # of the noise: stands for (seed, choice)
    position="i32",  # of the token to be sampled
    temperature="f32",  # 0 takes the first of the largest logits
    top_k="i32",  # 0 is off; tokens that tie with the k-th are kept
    top_p="f32",  # keeps a token if the likelier ones hold less than this share; the likeliest always stays
    min_p="f32",
    presence_penalty="f32",
    frequency_penalty="f32",
    repetition_penalty="f32",
    bias_start="i32",  # in the step's tail: bias_count pairs of (token, bits of a float)
    bias_count="i32",
    mask_start="i32",  # in the step's tail; -1 if there is no mask
    top_logprobs="i32",  # -1 leaves the result's `logprob` and `top` unwritten
)
TOP_LOGPROB = Record("TopLogprob", token="i32", logprob="f32")
SAMPLED_TOKEN = Record(
    "SampledToken",
    token="i32",  # -1 if a logit is NaN or +inf, if no token is left, or if the target is not in the vocabulary
    logprob="f32",  # of the logits as they came (soft-capped), as are those in `top`
    top=Repeated(TOP_LOGPROB, MAX_TOP_LOGPROBS),  # descending; ties go to the lower id
)
# Copies a token's keys and values from one slot to another, in every layer of a cache group.
MOVE = Record("Move", source="i32", target="i32")
# counts[target] = counts[source], with `token` counted once more unless it is -1. Both are sequence indices.
RECOUNT = Record("Recount", source="i32", target="i32", token="i32")
# Applies `count` tokens of the last step, from the journal, to the state in slot `source` (-1 is zeros), into `target`.
REPLAY = Record("Replay", first_token="i32", count="i32", source="i32", target="i32")
# Tokens of a step that share an adapter, followed by -1. Those with no adapter, and padding, have the slot -1.
LORA_GROUP = Record("LoraGroup", slot="i32", tokens=Repeated("i32", LORA_TOKENS))
RECORDS = (SEQUENCE, SAMPLE_ROW, TOP_LOGPROB, SAMPLED_TOKEN, MOVE, RECOUNT, REPLAY, LORA_GROUP)


def lora_groups(tokens: int, slots: int) -> int:
    """How many LORA_GROUP records start a step's tail: the most that its tokens can need. The empty ones come last."""
    kinds = min(tokens, slots + 1)
    return kinds + (tokens - kinds) // LORA_TOKENS if slots else 0


def state_floats(key_dim: int, value_dim: int) -> int:
    """Of one head of a recurrent layer: its matrix, and the queries, keys and values that its convolution will see."""
    floats = key_dim * value_dim + (CONV_TAPS - 1) * (2 * key_dim + value_dim)
    return -(-floats // 64) * 64  # so that every head starts on 256 bytes


def journal_floats(key_dim: int, value_dim: int) -> int:
    """Of what one draft token would do to such a head: its inputs, its key, its update, and its decay with padding."""
    return (2 * key_dim + value_dim) + key_dim + value_dim + 16


class StepInput(NamedTuple):
    """One int32 array among the bytes of a step."""

    length: str  # which of the step's sizes it follows: tokens, sequences or rows; `words` takes all that is left
    words: int = 1  # in each entry
    per_table: bool = False  # there is one for each page table; see `step_inputs`
    for_shared_kv: bool = False  # it is there only if the model's last layers read the caches of earlier ones

    @property
    def shape(self) -> tuple[str] | tuple[str, int]:
        return (self.length,) if self.words == 1 else (self.length, self.words)


# In the order in which they are packed.
STEP_INPUTS = {
    "tokens": StepInput("tokens"),  # an id below 0 stands for the token last sampled for sequence -1 - id
    "positions": StepInput("tokens"),
    "tree_masks": StepInput("tokens", 2),  # bit j hides new token j of the same sequence; 0 except in draft trees
    "slots": StepInput("tokens", per_table=True),  # page * 16 + place in the page; -1 marks padding
    "sequences": StepInput("sequences", SEQUENCE.words, per_table=True),
    "rows": StepInput("rows"),  # the tokens whose logits are wanted
    # Such layers run only on those tokens. These are the inputs of a step that has no others.
    "wanted_positions": StepInput("rows", for_shared_kv=True),
    "wanted_tree_masks": StepInput("rows", 2, for_shared_kv=True),
    "wanted_sequences": StepInput("sequences", SEQUENCE.words, per_table=True, for_shared_kv=True),
    "settings": StepInput("rows", SAMPLE_ROW.words),
    "tail": StepInput("words"),  # whatever varies in length: page tables, biases and grammar masks
}


def step_inputs(tables: int, shared_kv: bool = False) -> dict[str, StepInput]:
    """STEP_INPUTS for a model with so many page tables: `slots` becomes `slots_0`, `slots_1` and so on."""
    return {
        f"{name}_{table}" if kind.per_table else name: kind
        for name, kind in STEP_INPUTS.items()
        if shared_kv or not kind.for_shared_kv
        for table in range(tables if kind.per_table else 1)
    }
