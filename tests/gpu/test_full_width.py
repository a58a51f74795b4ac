"""Two layers at Llama-3-8B's widths, where every path of the products and of attention is taken."""

import functools
from array import array

import numpy as np
import pytest
import torch

from llmc.runtime.engine.engine import Engine
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams, Span
from tests import parity, tiny

pytestmark = pytest.mark.gpu
WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
WIDTHS |= {"vocab_size": 128256}
TEXTS = 40
SCHEDULE = [
    (1100,) + (0,) * (TEXTS - 1),  # a prompt's GEMMs
    (1,) + (0,) * (TEXTS - 1),  # the graph for one token
    (1,) + (3,) * (TEXTS - 1),
    *((1,) * count + (0,) * (TEXTS - count) for count in (2, 3, 8, 13, 20, TEXTS)),  # graphs, most of them padded
    (1, 200) + (1,) * (TEXTS - 2),
]
TREE = (-1, 0, 1, 2, 0, 4, 1, 0)  # each token's parent
PATHS = ([0, 1, 2, 3], [0, 1, 6], [0, 7], [0, 4, 5])


@pytest.fixture(scope="module")
def reference_of():
    return functools.cache(tiny.reference)


@pytest.mark.parametrize("shards", [1, 2])  # two send the large steps' sums in 16 bits
def test_four_bits_match_their_dequantized_weights_with_graphs_on(build, reference_of, shards):
    built = build("q4f16_1", device="cuda", shards=shards, **WIDTHS)
    reference = reference_of(built.checkpoint, built.folder)
    with built.executor(mode="server", overrides="max_total_seq_length=8192") as executor:
        parity.assert_as_close_as_rounding_allows(executor, reference, "float16", schedule=SCHEDULE)
        prompt = list(range(1000, 1030))
        output = Engine(executor).generate([EngineRequest(0, prompt, 24)])[0]
    # Only ids that the tokenizer has are sampled. Each is the reference's choice, or ties with it within rounding.
    logits = tiny.reference_logits(reference, prompt + output)[len(prompt) - 1 : -1, :512]
    assert (logits.max(axis=1) - logits[range(len(output)), output]).max() < 0.02


@pytest.mark.parametrize("shards", [1, 2])
def test_a_tree_has_the_logits_of_plain_decoding(build, reference_of, shards):
    """After each of its tokens, and after the one that follows a side branch once that is kept."""
    built = build("q4f16_1", device="cuda", shards=shards, **WIDTHS)
    prompt, draft_tokens, pages = list(range(1000, 1140)), list(range(20, 28)), array("i", range(10))
    texts = [[draft_tokens[index] for index in path] for path in PATHS]
    texts[-1].append(99)
    sizes = "max_total_seq_length=1024;spec_draft_length=7"
    with built.executor(overrides=sizes, speculative_mode="ngram") as executor:

        def span(tokens, offset, parents=()):
            return Span(0, tokens, len(prompt) + offset, pages, SamplingParams(), sample=True, parents=parents)

        executor.logits([span(prompt, -len(prompt))])
        of_tree = executor.logits([tree := span(draft_tokens, 0, TREE)])
        executor.keep(tree, PATHS[-1])
        drafted = np.concatenate([*(of_tree[path] for path in PATHS), executor.logits([span([99], len(PATHS[-1]))])])
        plain = np.concatenate([executor.logits([span([t], at)]) for text in texts for at, t in enumerate(text)])

    reference = reference_of(built.checkpoint, built.folder)

    def expected():
        return np.concatenate([tiny.reference_logits(reference, prompt + text)[len(prompt) :] for text in texts])

    exact = expected()
    with parity.rounding(reference, torch.float16, int8_inputs=False):
        allowed = 2 * parity.token_errors(expected(), exact).max() + 1e-4
    assert parity.token_errors(drafted, plain).max() < allowed
    assert parity.token_errors(drafted, exact).max() < allowed
