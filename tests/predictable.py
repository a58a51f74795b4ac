"""A tiny model whose text can be foreseen, and Medusa heads in the published layout that foresee it or do not.

Its likeliest token after `t` is `NEXT[t]`, so its greedy text goes round in cycles. Its layers still read the whole
context, so a wrong key in the cache shows in the logprobs, and in what is sampled.
"""

import functools
import json
from pathlib import Path

import numpy as np
import torch

from llmc.compiler.convert.heads.convert import convert_heads
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.modes import make_speculator
from tests import tiny

VOCABULARY, WIDTH = tiny.SHAPE["vocab_size"], tiny.SHAPE["hidden_size"]
CYCLE = 32
NEXT = np.arange(VOCABULARY) // CYCLE * CYCLE + (np.arange(VOCABULARY) + 7) % CYCLE
SHARPNESS = 0.085  # at temperature 1, the foreseen token is sampled about four times in five
HEADS = 5


def following(token: int, count: int) -> list[int]:
    """The greedy text after `token`."""
    return [token := int(NEXT[token]) for _ in range(count)]


@functools.cache
def _embedding() -> torch.Tensor:
    return torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(7))


def _foreseeing(places: int) -> torch.Tensor:
    """A vocabulary projection that favours the token so many places on."""
    projection, targets = torch.empty(VOCABULARY, WIDTH), np.arange(VOCABULARY)
    for _ in range(places):
        targets = NEXT[targets]
    projection[targets] = SHARPNESS * _embedding()
    return projection


def save_model(folder: Path, seed: int = 0) -> Path:
    """Models of different seeds agree on the greedy text."""
    model = tiny.tiny_model(seed=seed)
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(2 * _embedding())
        model.lm_head.weight.copy_(_foreseeing(1))
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


def head_tensors(kind: str, heads: int = HEADS, layers: int = 1, prefix: str = "") -> dict[str, torch.Tensor]:
    """`kind` is "right", "second" (each head's second choice is right) or "random"."""
    generator, tensors = torch.Generator().manual_seed(11), {}

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator) / WIDTH**0.5

    for head in range(heads):
        for layer in range(layers):
            tensors[f"{prefix}{head}.{layer}.linear.weight"] = 0.3 * noise(WIDTH, WIDTH)
            tensors[f"{prefix}{head}.{layer}.linear.bias"] = noise(WIDTH)
        right = _foreseeing(head + 2)
        projections = {"right": 3 * right, "second": 2 * right + 3 * _foreseeing(head + 12)}
        tensors[f"{prefix}{head}.{layers}.weight"] = projections.get(kind, noise(VOCABULARY, WIDTH))
    return tensors


def save_heads(folder: Path, kind: str, heads: int = HEADS, layers: int = 1) -> Path:
    """As Medusa's authors publish them."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(head_tensors(kind, heads, layers), folder / "medusa_lm_head.pt")
    (folder / "config.json").write_text(json.dumps({"medusa_num_heads": heads, "medusa_num_layers": layers}))
    return folder


def model(build, quantization: str = "q0f32", seed: int = 0, **options):
    """It has the shape of the usual tiny model, and so its library. `options` are those of `build`."""
    usual = build(quantization, **options)
    checkpoint, folder = build.root / f"predictable-{seed}", build.root / f"predictable-{seed}-{quantization}"
    if not checkpoint.exists():
        save_model(checkpoint, seed)
    if not folder.exists():
        gen_config(str(checkpoint), folder, quantization)
        convert_weight(str(checkpoint), folder, quantization)
    return usual._replace(checkpoint=checkpoint, folder=folder)


def heads(build, kind: str, quantization: str = "q0f32", device: str = "cpu", shards: int = 1) -> str:
    """What --additional-models takes for converted and compiled heads."""
    folder = build.root / f"heads-{kind}-{quantization}"
    if not folder.exists():
        convert_heads(str(save_heads(build.root / f"heads-{kind}", kind)), folder, quantization)
    return f"{folder},{build.library(folder, device, tensor_parallel_shards=shards)}"


class Run:
    """What an engine made of some requests: each one's tokens and their logprobs, and the paths kept in its trees."""

    def __init__(self, executor, requests, *, speculate: bool = True, matchers=None) -> None:
        self.tokens, self.logprobs = {request.id: [] for request in requests}, {request.id: [] for request in requests}
        self.reasons, self.paths, self._executor, self._now = {}, [], executor, 0.0
        engine = Engine(self, speculator=make_speculator(executor, self._clock) if speculate else None)
        for request in requests:
            engine.add(request, matchers and matchers(request))
        while engine.busy:
            step_output = engine.step()
            assert not step_output.failed
            for request_id, token, sampled in step_output.tokens:
                self.tokens[request_id].append(token)
                self.logprobs[request_id] += [sampled.logprob] if sampled else []
            self.reasons |= dict(step_output.finished)
            engine.scheduler.audit()
        self.stats = engine.scheduler.stats

    def __getattr__(self, name: str):
        return getattr(self._executor, name)

    def _clock(self) -> float:
        """A step takes a second and all else next to nothing, so drafting pays however busy the host is."""
        self._now += 1e-3
        return self._now

    def collect(self):
        self._now += 1
        return self._executor.collect()

    def keep(self, span, path) -> None:
        self.paths.append(list(path))
        self._executor.keep(span, path)

    @property
    def side_branches(self) -> int:
        """Paths that left the first branch, so that keys and values had to be moved."""
        return sum(path != list(range(len(path))) for path in self.paths)

    def assert_equals(self, plain: "Run", tolerance: float = 1e-4) -> None:
        np.testing.assert_equal((self.tokens, self.reasons), (plain.tokens, plain.reasons))
        for request_id, logprobs in plain.logprobs.items():
            np.testing.assert_allclose(self.logprobs[request_id], logprobs, rtol=0, atol=tolerance)
