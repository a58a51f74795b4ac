"""A step as the 32-bit words that the library reads, and its samples as they come back.

llmc/abi.py defines the inputs and records. Where each section starts depends only on the step's Shape, so
a captured graph finds its inputs; what varies in length (page tables and masks) comes last.
"""

import functools
import hashlib
import itertools
import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from llmc.abi import LORA_GROUP, SAMPLE_ROW, SAMPLED_TOKEN, SEQUENCE, TOP_LOGPROB, lora_groups, step_inputs
from llmc.metadata import round_up
from llmc.runtime.messages.lora_groups import pack_lora_groups
from llmc.runtime.messages.step import (
    MAX_DRAFTING_SEQUENCES,
    MAX_TREE_TOKENS,
    PAGE_TOKENS,
    PENDING,
    EngineLimits,
    SampledToken,
    SamplingParams,
    Span,
    pages_for,
)

MAX_SPAN_BIASES = 4096
SPARE_INDICES = MAX_TREE_TOKENS - 1  # after the sequences' own, one for each draft token in a step
_BIAS = struct.Struct("<if")
_GREEDY = SamplingParams()
_input_names = functools.cache(step_inputs)


class Shape(NamedTuple):
    tokens: int
    sequences: int
    rows: int


@functools.lru_cache(maxsize=256)
def sections(shape: Shape, tables: int, shared_kv: bool) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Each input's first word and shape, for a model with so many page tables. `tail` takes the rest."""
    lengths, placed, word = shape._asdict() | {"words": 0}, {}, 0
    for name, kind in step_inputs(tables, shared_kv).items():
        placed[name] = (word, sizes := (lengths[kind.length], *kind.shape[1:]))
        word += -(-math.prod(sizes) // 4) * 4  # each starts on 16 bytes
    return placed


def most_words(limits: EngineLimits, vocabulary: int, spare_indices: int) -> int:
    """The size of the largest step, and of the biases that lie after it."""
    chunk, sequences, tables = limits.prefill_chunk_size, limits.max_num_sequence, limits.tables
    mask = -(-vocabulary // 32)
    biases = 0 if limits.pooled else 2 * MAX_SPAN_BIASES
    per_sequence = tables * max(2, pages_for(limits.context_window_size)) + biases + mask
    tail = sequences * per_sequence + spare_indices * mask + lora_groups(chunk, limits.lora_slots) * LORA_GROUP.words
    return sections(Shape(chunk, sequences, chunk), tables, limits.shared_kv)["tail"][0] + round_up(tail, 4)


def _graph_batches(max_num_sequence: int) -> list[int]:
    sizes = [1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, max_num_sequence, 64)]
    return [size for size in sizes if size < max_num_sequence] + [max_num_sequence]


def graph_shapes(limits: EngineLimits, draft_tokens: int) -> tuple[Shape, ...]:
    """The steps that get a CUDA graph: those that decode, with up to `draft_tokens` more tokens to a sequence."""
    if limits.pooled:
        return ()
    batches = _graph_batches(limits.max_num_sequence)
    shapes = {Shape(size, size, size) for size in batches}
    for sequences in (size for size in batches if draft_tokens and size <= MAX_DRAFTING_SEQUENCES):
        for size in (2, 4, 8, 16, 24, 32, 48, MAX_TREE_TOKENS):
            if sequences < (tokens := min(size, limits.prefill_chunk_size)):
                shapes.add(Shape(tokens, sequences, tokens))
            if size >= sequences * (1 + draft_tokens):
                break
    return tuple(sorted(shapes))


@functools.lru_cache(maxsize=4096)
def padded(shape: Shape, graphs: tuple[Shape, ...]) -> Shape:
    """The smallest of `graphs` that can run such a step, or the shape itself."""
    for graph in graphs:
        # With as many tokens as sequences, attention takes it that each has one.
        alike = (graph.tokens == graph.sequences) == (shape.tokens == shape.sequences)
        if alike and graph.tokens >= shape.tokens and graph.sequences >= shape.sequences:
            return graph
    return shape


@functools.lru_cache(maxsize=4096)
def _noise_key(seed: int, choice: int) -> bytes:
    return hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()


def _unsampled_row(target: int, top_logprobs: int) -> bytes:
    return _row(-1, _GREEDY, 0, top_logprobs, target=target)


def _slots(pages: "array[int]", start: int, end: int) -> "array[int]":
    whole: list[int] = []
    for page in pages[start // PAGE_TOKENS : pages_for(end)]:
        whole += range(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
    return array("i", whole[start % PAGE_TOKENS :][: end - start])


@functools.lru_cache(maxsize=1024)
def _tree(parents: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Each token's depth, and the bits of the earlier tokens that are not its ancestors."""
    if len(parents) > MAX_TREE_TOKENS:
        raise ValueError(f"a tree of {len(parents)} tokens; the limit is {MAX_TREE_TOKENS}")
    depths: list[int] = []
    lines: list[int] = []
    for index, parent in enumerate(parents):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        lines.append((lines[parent] if parent >= 0 else 0) | 1 << index)
    return depths, [~line & ((1 << index) - 1) for index, line in enumerate(lines)]


class PackedStep(NamedTuple):
    shape: Shape
    words: bytes
    top_logprobs: list[int]  # for each real row; -1 if it wants no logprobs. If pooled, whether the row is wanted.
    spare_indices: dict[int, int]  # by the seq_index of each span with draft tokens, that of its first one


def pack_step(spans: Sequence[Span], limits: EngineLimits, graphs: tuple[Shape, ...], words: int) -> PackedStep:
    """A step that fits one of `graphs` is padded to it. The inputs have `words` words, and its biases are there."""
    if any(span.bias for span in spans):
        whole = Shape(sum(len(span.tokens) for span in spans), len(spans), sum(span.sample_count for span in spans))
        placed = sections(_step_shape(whole, spans, limits, graphs), limits.tables, limits.shared_kv)
        words -= placed["tail"][0]  # rows count from the tail's start
    spare_indices, first_spare = {}, limits.max_num_sequence
    tokens, positions, rows = array("i"), array("i"), array("i")
    masks, tail, settings, tops = array("Q"), array("i"), bytearray(), []
    if limits.lora_slots:
        padded_tokens = padded(Shape(sum(len(span.tokens) for span in spans), len(spans), 0), graphs).tokens
        tail += pack_lora_groups(spans, padded_tokens, limits.lora_slots)
    for span in spans:
        first, count, start, sampling = len(tokens), len(span.tokens), span.start, span.sampling
        if count == 1:
            tokens.append(-1 - span.seq_index if span.tokens[0] == PENDING else span.tokens[0])
        else:
            tokens.extend(span.tokens)
        if span.parents:
            depths, hidden = _tree(tuple(span.parents))
            positions.extend([start + depth for depth in depths])
            masks.extend(hidden)
        else:
            positions.extend(range(start, start + count))
            masks.frombytes(bytes(8 * count))

        top = -1 if sampling.top_logprobs is None else sampling.top_logprobs
        for index, target in enumerate(span.targets):
            rows.append(first + index)
            tops.append(max(top, 0))
            settings += _unsampled_row(target, max(top, 0))
        if limits.pooled:  # every span has a row, which is dropped if its text goes on in a later step
            pooled = span.pooled
            rows.append(first + (count - 1 if pooled.first < 0 else pooled.first))
            tops.append(span.sample)
            settings += bytes(SAMPLE_ROW.struct.size)
            if (second := pooled.second_text) < count:
                positions[first + second :] = array("i", range(second + pooled.type_shift, count + pooled.type_shift))
        elif span.sample:
            row = first if span.parents else first + count - 1
            bias = (bias_start(words, span.seq_index), len(span.bias)) if span.bias else (0, 0)
            rows.append(row)
            tops.append(top)
            own = _row(span.seq_index, sampling, positions[row] + 1, top, bias, _add_mask(span.mask, tail))
            settings += own
            if span.parents:
                spare_indices[span.seq_index] = first_spare
                rows.extend(range(first + 1, first + count))
                tops += [top] * (count - 1)
                settings += _draft_rows(own, first_spare, positions[first + 1 :], span.draft_masks, tail)
                first_spare += count - 1

    real = Shape(len(tokens), len(spans), len(rows))
    shape = _step_shape(real, spans, limits, graphs)
    if shape != real:
        for part in (tokens, positions, masks):
            part.extend([0] * (shape.tokens - real.tokens))
        rows.extend([0] * (shape.rows - real.rows))
        settings += _unsampled_row(-1, -1) * (shape.rows - real.rows)
    parts: dict[str, array[int] | bytearray] = {
        "tokens": tokens,
        "positions": positions,
        "tree_masks": masks,
        "rows": rows,
        "settings": settings,
    }
    for table in range(tables := limits.tables):
        of_states = table > len(limits.window_pools)
        packed = _pack_states(spans, limits, shape, tail) if of_states else _pack_table(spans, table, shape, tail)
        parts[f"slots_{table}"], parts[f"sequences_{table}"] = packed
    if limits.shared_kv:
        parts["wanted_positions"] = array("i", (positions[row] for row in rows))
        parts["wanted_tree_masks"] = array("Q", (masks[row] for row in rows))
        for table in range(tables):
            parts[f"wanted_sequences_{table}"] = _wanted_sequences(spans, bytes(parts[f"sequences_{table}"]))
    parts["tail"] = tail
    return PackedStep(
        shape, _joined(*map(parts.__getitem__, _input_names(tables, limits.shared_kv))), tops, spare_indices
    )


def _step_shape(real: Shape, spans: Sequence[Span], limits: EngineLimits, graphs: tuple[Shape, ...]) -> Shape:
    shape = padded(real, graphs)
    if limits.shared_kv and shape.rows == shape.sequences and any(span.sample_count > 1 for span in spans):
        return shape._replace(rows=shape.rows + 1)  # or attention would take it that no sequence has two
    return shape


def _pack_table(spans: Sequence[Span], table: int, shape: Shape, tail: "array[int]") -> "tuple[array[int], bytearray]":
    """The tokens' slots and the sequences' records under one page table, whose entries go into `tail`."""
    slots, sequences, pack = array("i"), bytearray(), SEQUENCE.pack
    for span in spans:
        pages, start, count = span.window_pages[table - 1] if table else span.pages, span.start, len(span.tokens)
        page_count = -(-(start + count) // PAGE_TOKENS)
        if len(pages) < page_count:
            raise ValueError(f"{len(pages)} pages cannot hold {start + count} tokens")
        sequences += pack(first_token=len(slots), count=count, length=start + count, first_page=len(tail))
        tail += pages[:page_count]
        if count == 1:
            slots.append(pages[start // PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS)
        else:
            slots += _slots(pages, start, start + count)
    slots.extend([-1] * (shape.tokens - len(slots)))
    return slots, sequences.ljust(shape.sequences * SEQUENCE.struct.size, b"\0")


def _wanted_sequences(spans: Sequence[Span], records: bytes) -> bytearray:
    """The sequences' records, cut to their tokens whose logits are wanted."""
    wanted, first = bytearray(), 0
    for span, (*_, first_page) in zip(spans, SEQUENCE.struct.iter_unpack(records), strict=False):
        count = span.sample_count
        if span.sample and span.targets and count != len(span.tokens):
            raise ValueError("a span that samples must score all its other tokens, or none")
        length = span.start + (len(span.tokens) if span.sample else count) if count else 0
        wanted += SEQUENCE.pack(first_token=first, count=count, length=length, first_page=first_page)
        first += count
    return wanted.ljust(len(records), b"\0")


def _pack_states(
    spans: Sequence[Span], limits: EngineLimits, shape: Shape, tail: "array[int]"
) -> "tuple[array[int], bytearray]":
    """The same for recurrent states. STATES in compiler/kernels/signatures.py says what they make of a page table."""
    slots, sequences, first = array("i", [-1]) * shape.tokens, bytearray(), 0
    for span in spans:
        count = len(span.tokens)
        if span.parents and (list(span.parents) != list(range(-1, count - 1)) or shape.tokens > MAX_TREE_TOKENS):
            raise ValueError(f"with recurrent layers, drafts are chains in a step of up to {MAX_TREE_TOKENS} tokens")
        sequences += SEQUENCE.pack(first_token=first, count=count, length=span.start + count, first_page=len(tail))
        tail.extend((limits.source_slot(span), -1 if span.parents else span.seq_index))
        for tokens, number in span.snapshots:
            slots[first + tokens - span.start - 1] = limits.max_num_sequence + number
        first += count
    return slots, sequences.ljust(shape.sequences * SEQUENCE.struct.size, b"\0")


def pack_rows(
    rows: Sequence[int], wanted: Sequence[tuple[SamplingParams, int]], top: int, first_spare: int
) -> PackedStep:
    """No tokens, only rows of the last step's hidden states, each with how and at which position to sample."""
    settings = bytearray()
    for seq_index, (s, position) in enumerate(wanted, start=first_spare):
        unpenalized = SamplingParams(s.seed, s.choice, s.temperature, s.top_k, s.top_p, s.min_p)
        settings += _row(seq_index, unpenalized, position, top)
    return PackedStep(Shape(0, 0, len(rows)), _joined(array("i", rows), settings), [top] * len(rows), {})


def _joined(*parts: "array[int] | bytearray") -> bytes:
    words = bytearray()
    for part in parts:
        words += part
        words += bytes(-len(words) % 16)
    return bytes(words)


def bias_start(words: int, seq_index: int) -> int:
    """A sequence's bias stays at the end of the inputs' `words`, where no step reaches, so it is sent only once."""
    return words - (seq_index + 1) * 2 * MAX_SPAN_BIASES


def pack_bias(bias: Sequence[tuple[int, float]]) -> bytes:
    if len(bias) > MAX_SPAN_BIASES:
        raise ValueError(f"{len(bias)} biased tokens; the limit is {MAX_SPAN_BIASES}")
    return b"".join(itertools.starmap(_BIAS.pack, bias))


def _add_mask(mask: bytes | None, tail: "array[int]") -> int:
    if mask is None:
        return -1
    tail.frombytes(mask)
    return len(tail) - len(mask) // 4


def _row(
    seq_index: int,
    sampling: SamplingParams,
    position: int,
    top_logprobs: int,
    bias: tuple[int, int] = (0, 0),
    mask_start: int = -1,
    target: int = -1,
) -> bytes:
    return SAMPLE_ROW.pack(
        seq_index=seq_index,
        target=target,
        key=_noise_key(sampling.seed, sampling.choice),
        position=position,
        # Below this, dividing by the temperature could overflow, and sampling is greedy anyway.
        temperature=sampling.temperature if sampling.temperature > 1e-6 else 0.0,
        top_k=min(sampling.top_k, 2**31 - 1),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        bias_start=bias[0],
        bias_count=bias[1],
        mask_start=mask_start,
        top_logprobs=top_logprobs,
    )


def _draft_rows(
    row: bytes, first_index: int, positions: "array[int]", masks: Sequence[bytes], tail: "array[int]"
) -> "array[int]":
    """Like their sequence's own row, but for the seq_index, the position and the mask."""
    words, width, word_of = array("i", row * len(positions)), SAMPLE_ROW.words, SAMPLE_ROW.word_of
    for index, position in enumerate(positions):
        words[index * width + word_of["seq_index"]] = first_index + index
        words[index * width + word_of["position"]] = position + 1
    for index, mask in enumerate(masks):
        words[index * width + word_of["mask_start"]] = _add_mask(mask, tail)
    return words


def unpack_vectors(words: bytes, wanted: Sequence[int]) -> list[bytes]:
    size = len(words) // len(wanted)
    return [words[row * size : (row + 1) * size] for row, is_wanted in enumerate(wanted) if is_wanted]


def unpack_samples(words: bytes, top_logprobs: Sequence[int]) -> list[SampledToken]:
    tokens = memoryview(words).cast("i")[SAMPLED_TOKEN.word_of["token"] :: SAMPLED_TOKEN.words]
    record, entry, samples = SAMPLED_TOKEN.struct, TOP_LOGPROB.struct, []
    for row, top in enumerate(top_logprobs):
        if top < 0 or tokens[row] < 0:
            samples.append(SampledToken(tokens[row]))
        else:
            token, logprob, likeliest = record.unpack_from(words, row * record.size)
            samples.append(SampledToken(token, logprob, tuple(entry.iter_unpack(likeliest[: top * entry.size]))))
    return samples
