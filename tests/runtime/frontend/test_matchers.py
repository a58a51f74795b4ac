"""A request's constraints are the same after a restart of the engine, and along draft tokens."""

import dataclasses
import random

import pytest

from llmc.config import ModelConfig
from llmc.runtime.grammar.grammar import Grammars
from tests.runtime.dialects import DIALECTS, model_with
from tests.runtime.frontend.parsers.round_trip import Model


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "[abc]{99}"}])
def test_a_resumed_or_drafted_matcher_has_the_same_masks(text_model, tmp_path, fields):
    folder = model_with(text_model, tmp_path / "model", DIALECTS["qwen3_xml"].template)
    model, grammars, choose = (
        Model(folder),
        Grammars(folder / "tokenizer.json", ModelConfig.load(folder)),
        random.Random(5),
    )
    prepared = model.prepare(thinking_token_budget=6, bad_words=["ab", "cc"], **fields)
    (request,), letters = (
        prepared.engine_requests,
        [model.tokenizer.encode(c, add_special_tokens=False)[0] for c in "abc"],
    )
    matcher, output = grammars.matcher(request), []
    for _ in range(40):
        mask = matcher.mask()
        assert grammars.matcher(dataclasses.replace(request, output=output[:])).mask() == mask
        allowed = [token for token in range(512) if mask[token // 8] >> token % 8 & 1]
        output.append(choose.choice([token for token in letters if token in allowed] or allowed))
        drafted = matcher.after(output[-1])
        assert matcher.mask() == mask and not matcher.accept(output[-1]) and drafted.mask() == matcher.mask()
    answer = model.parse(prepared, output)
    assert len(answer.reasoning) == 6 and len(answer.text) > 20 and "ab" not in answer.text and "cc" not in answer.text
