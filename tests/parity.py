"""Drives an Executor through every kind of step, and compares its logits with a transformers model's."""

import contextlib
from array import array

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from llmc.runtime.messages.step import PAGE_TOKENS, SamplingParams, Span
from tests import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Each step says how many more tokens each of four texts gets.
SCHEDULE = [
    (70, 0, 0, 0),  # a whole prompt
    (1, 0, 0, 0),  # decode
    (0, 17, 0, 0),  # a prompt in chunks that end on and off page borders
    (0, 15, 0, 0),
    (1, 40, 5, 1),  # mixed
    (1, 1, 0, 0),
    (1, 1, 1, 0),  # three, which a GPU pads to a graph of four
    (1, 1, 1, 1),
    (2, 1, 9, 30),
    (1, 1, 1, 1),
]


def compare(executor, reference, schedule=SCHEDULE, seed=0, texts=None):
    """Gives llmc's logits and the reference's, [tokens, vocabulary], for every token of the schedule."""
    random = np.random.default_rng(seed)
    lengths = np.sum(schedule, axis=0)
    texts = texts or [random.integers(reference.config.vocab_size, size=length).tolist() for length in lengths]
    expected = [tiny.reference_logits(reference, text[:length]) for text, length in zip(texts, lengths, strict=True)]

    def page_tables(pool):
        free = iter(random.permutation(pool).tolist())
        return [array("i", (next(free) for _ in range(0, length, PAGE_TOKENS))) for length in lengths]

    pages, windows = (
        page_tables(executor.limits.pages),
        [page_tables(pool.pages) for pool in executor.limits.window_pools],
    )
    done, ours, theirs = [0] * len(texts), [], []
    for counts in schedule:
        spans = []
        for seq_index, count in enumerate(counts):
            if count:
                start, done[seq_index] = done[seq_index], done[seq_index] + count
                tokens = texts[seq_index][start : start + count]
                own = [tables[seq_index] for tables in windows]
                spans.append(
                    Span(
                        seq_index,
                        tokens,
                        start,
                        pages[seq_index],
                        SamplingParams(),
                        own,
                        sample=True,
                        targets=tokens[1:],
                    )
                )
                theirs.append(expected[seq_index][start : start + count])
        ours.append(executor.logits(spans))
    return np.concatenate(ours), np.concatenate(theirs)


def largest_error(executor, reference, **options):
    ours, theirs = compare(executor, reference, **options)
    return np.abs(ours - theirs).max()


def token_errors(logits, right):
    """Each token's relative error, in the Euclidean norm."""
    return np.linalg.norm(logits - right, axis=1) / np.linalg.norm(right, axis=1)


def relative_error(executor, reference, **options):
    """The worst token's."""
    return token_errors(*compare(executor, reference, **options)).max()


def assert_as_close_as_rounding_allows(executor, reference, dtype, int8_inputs=False, **options):
    """llmc may stray from the reference twice as far as transformers itself does with the same roundings."""
    if routers(reference):
        options.setdefault("texts", firmly_routed(reference, np.sum(options.get("schedule", SCHEDULE), axis=0)))
    ours, exact = compare(executor, reference, **options)
    with rounding(reference, getattr(torch, dtype), int8_inputs):
        _, rounded = compare(executor, reference, **options)
    errors, yardstick = token_errors(ours, exact), token_errors(rounded, exact)
    assert errors.mean() < 2 * yardstick.mean() + 1e-5, (errors.mean(), yardstick.mean())
    assert errors.max() < 2 * yardstick.max() + 1e-4, (errors.max(), yardstick.max())


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def firmly_routed(model, lengths, noise=0.04, trials=12):
    """Random texts, none of whose tokens gets other experts if the routers' inputs are a few percent off.

    A token that is near a tie would differ by a whole expert after the least rounding, and hide everything else.
    """
    generator, vocabulary = torch.Generator().manual_seed(0), model.config.vocab_size
    tokens = torch.randint(vocabulary, (len(lengths), max(lengths)), generator=generator)
    wanted = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    def mark_ties(router, inputs, outputs):
        x = inputs[0].flatten(0, -2)
        errors = torch.randn(trials, 1, x.shape[1], generator=torch.Generator().manual_seed(1))
        moved = x + noise * x.std(1, keepdim=True) * torch.cat([errors, -errors])
        chosen = router.forward(moved.flatten(0, 1))[2].unflatten(0, (2 * trials, -1))
        tied.logical_or_((chosen.sort().values != outputs[2].sort().values).any(2).any(0).view_as(tied))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for router in routers(model):
            hooks.enter_context(router.register_forward_hook(mark_ties))
        while True:  # a token's choices depend only on those before it, so the firm start of each text grows
            tied = torch.zeros_like(wanted)
            model.base_model(tokens, use_cache=False)
            if not (tied & wanted).any():
                return [text[:length].tolist() for text, length in zip(tokens, lengths, strict=True)]
            tokens = torch.where(tied, torch.randint(vocabulary, tokens.shape, generator=generator), tokens)


@contextlib.contextmanager
def rounding(model, dtype, int8_inputs):
    """Each matrix's input and output are rounded to `dtype`; or the input to 8 bits with a scale for each 32."""

    def before(_, inputs):
        if not int8_inputs:
            return inputs[0].to(dtype).float()
        width = inputs[0].shape[-1]
        groups = torch.nn.functional.pad(inputs[0], (0, -width % 32)).unflatten(-1, (-1, 32))
        scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return ((groups / scale).round() * scale).flatten(-2)[..., :width]

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(lambda _, __, out: out.to(dtype).float()))
        yield


def greedy(reference, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(tiny.reference_logits(reference, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
