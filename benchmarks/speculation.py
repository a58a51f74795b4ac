"""Speculative decoding against llmc's own plain decoding. The last line is JSON.

    python -m benchmarks.speculation cpu [--heads FOLDER] [--only ngram,small_draft,medusa]
    python -m benchmarks.speculation verify [--model-lib q4f16_1.so]

`cpu` decodes the same prompts with and without draft tokens, in turn. Medusa runs if --heads names the output of
`llmc train_medusa` for the small model. `verify` times a step with a tree of 8 tokens against a plain one, on a GPU
at the shape of Llama-3-8B with random weights: first the steps alone, then with the engine's work around them.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llmc.config import TOKENIZER_FILE
from llmc.runtime.deploy.deployment import Deployment, prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.engine.speculation.modes import make_proposer
from llmc.runtime.engine.speculation.proposer import Candidate, Level, Proposer
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.executor.executor import Executor
from llmc.runtime.frontend.chat_prompt import ChatPrompts
from llmc.runtime.frontend.conversation import Message
from llmc.runtime.frontend.tokenizer import FileTokenizer
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams, Span, pages_for

# None has the form of the requests that `llmc train_medusa` makes up.
CHAT = (
    "Why does the sky turn red at sunset?",
    "My sourdough bread comes out flat and dense. Any idea what is going wrong?",
    "Plan a relaxed weekend in Lisbon for two people who like food and walking.",
    "When would a programmer choose a hash table over a balanced tree?",
    "I start a new job on Monday and I am nervous. Help me prepare for the first week.",
    "Who was Marie Curie, and what is she remembered for?",
    "Should I pay off my student loan early or put the money into savings?",
    "Teach me the rules of chess, assuming I have never played.",
)
PASSAGES = (
    "The harbour office opens at seven, when the first ferry has already left. Visitors who need a mooring should "
    "bring the boat's papers and proof of insurance to the window beside the fuel dock. Fees are charged by the metre "
    "and include water but not electricity. In a strong westerly wind the outer pontoon is closed, and the staff will "
    "direct you to the old coal quay, where the ladders are slippery at low tide.",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0].due <= right[0].due:\n"
    "            result.append(left.pop(0))\n        else:\n            result.append(right.pop(0))\n"
    "    for task in left + right:\n        if not task.cancelled:\n            result.append(task)\n    return result",
)
REPEATS = (
    f"Repeat this text exactly:\n\n{PASSAGES[0]}",
    f"Rename `result` to `merged` in this code, and give only the code:\n\n{PASSAGES[1]}",
    f"Copy this text, changing seven to eight:\n\n{PASSAGES[0]}",
    f"Add type hints to this function:\n\n{PASSAGES[1]}",
)
TURN = 8  # tokens for each stream
TREE = (-1, 0, 1, 2, 0, 4, 1, 0)  # each token's parent
KEPT = (0, 4, 5)  # a side branch, whose keys have to be moved
ENGINE_TOKENS = 48  # few, so that the context stays about the same
RIGHT_DRAFT_TOKENS = 3


class Case(NamedTuple):
    name: str
    prompts: tuple[str, ...] = CHAT
    streams: int = 1
    wrong: bool = False
    draft_length: int = 0


COMMON = (Case("chat"), Case("chat, 8 streams", streams=8))
CASES = {
    "ngram": (Case("repeats its prompt", REPEATS), *COMMON, Case("every draft wrong", REPEATS, wrong=True)),
    "small_draft": (*COMMON, Case("every draft wrong", wrong=True)),
    "medusa": (*COMMON, Case("chat, 7 drafts", draft_length=7), Case("every draft wrong", wrong=True)),
}


class Wrong(Proposer):
    """The worst case: a proposer that does all its work, is as sure as ever, and names other tokens."""

    def __init__(self, proposer: Proposer) -> None:
        self._proposer, self.outlook = proposer, proposer.outlook
        self.lag, self.catch_up = proposer.lag, proposer.catch_up

    def look_up(self, sequence: Sequence, depth: int) -> list[Level]:
        return self._spoilt(self._proposer.look_up(sequence, depth))

    def deepen(self, sequences: list[Sequence], depth: int) -> list[Level]:
        return self._spoilt(self._proposer.deepen(sequences, depth))

    def _spoilt(self, levels: list[Level]) -> list[Level]:
        return [
            [draft_token._replace(token=abs(draft_token.token - 10_000)) for draft_token in level] for level in levels
        ]


class Replay(Proposer):
    """Does a proposer's lookup, but drafts from a known text: up to RIGHT_DRAFT_TOKENS right, and the rest wrong."""

    def __init__(self, proposer: Proposer, text: list[int]) -> None:
        self._proposer, self._text = proposer, text

    def look_up(self, sequence: Sequence, depth: int) -> list[Level]:
        self._proposer.look_up(sequence, depth)
        coming = self._text[len(sequence.tokens) :][:depth]
        return [[Candidate(token ^ (level >= RIGHT_DRAFT_TOKENS), 0.5)] for level, token in enumerate(coming)]


class Runner:
    """One side of a race. Its clock runs only in its own steps, so that the two sides can take short turns."""

    def __init__(self, executor: Executor, case: Case) -> None:
        self.seconds, self.tokens, self.steps = 0.0, 0, 0  # a step counts once for each sequence in it
        self._executor, self._speculator, self._lost = executor, None, 0.0
        self._paused = time.perf_counter()
        if proposer := make_proposer(executor):
            proposer = Wrong(proposer) if case.wrong else proposer
            self._speculator = Speculator(proposer, executor.limits, draft_length=case.draft_length, clock=self._clock)

    def start(self, requests: list[EngineRequest]) -> None:
        """Reads the prompts, which is not timed. A draft model's reading comes later, and is."""
        self.engine = Engine(self._executor, prefix_cache=False, speculator=self._speculator)
        self.text: dict[int, list[int]] = {request.id: [] for request in requests}
        for request in requests:
            self.engine.add(request)
        while not all(self.text.values()):
            self.step(timed=False)

    def step(self, timed: bool = True) -> None:
        began = time.perf_counter()
        self._lost += began - self._paused
        generated = self.engine.step().tokens
        self._paused = time.perf_counter()
        for request_id, token, _ in generated:
            self.text[request_id].append(token)
        if timed:
            self.seconds += self._paused - began
            self.tokens += len(generated)
            self.steps += len({request_id for request_id, _, _ in generated})

    def _clock(self) -> float:
        return time.perf_counter() - self._lost


def race(deployment: Deployment, executors: list[Executor], case: Case, options: argparse.Namespace) -> dict[str, Any]:
    """Each round has the next prompts. A machine's speed wanders by the second, so turns are a few tokens long."""
    tokenizer, stops = FileTokenizer(deployment.folder / TOKENIZER_FILE), frozenset(deployment.config.stop_token_ids)
    chat = ChatPrompts(deployment.folder, deployment.config, tokenizer)
    plain, drafting = runners = [Runner(executor, case) for executor in executors]
    same_text = True
    for number in range(options.rounds if case.streams == 1 else -(-options.rounds // 2)):
        texts = [case.prompts[(number + stream) % len(case.prompts)] for stream in range(case.streams)]
        prompts = [tokenizer.encode_with_typed(chat.render([Message(role="user", content=t)], (), {})) for t in texts]
        sampling = SamplingParams(seed=number, temperature=options.temperature)
        for runner in runners:
            runner.start(
                [EngineRequest(n, prompt, options.new_tokens, sampling, stops) for n, prompt in enumerate(prompts)]
            )
        while busy := [runner for runner in runners if runner.engine.busy]:
            runner = min(busy, key=lambda runner: runner.tokens)
            goal = runner.tokens + TURN * case.streams
            while runner.engine.busy and runner.tokens < goal:
                runner.step()
        same_text &= plain.text == drafting.text
    theirs, ours = (runner.tokens / runner.seconds for runner in runners)
    rates = {"plain": theirs, "drafting": ours, "speed_up": ours / theirs}
    return rates | {"tokens_a_step": drafting.tokens / drafting.steps, "same_text": same_text}


def on_cpu(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(model: str, mode: str = "disable", additional: str | None = None) -> tuple[Deployment, Executor]:
            sizes = {"max_num_sequence": 8, "max_total_seq_length": 8 * (128 + options.new_tokens)}
            deployment = prepare(
                model, device="cpu", overrides=sizes, speculative_mode=mode, additional_models=additional
            )
            executor = stack.enter_context(contextlib.closing(Executor(deployment)))
            # The cache's memory is mapped when it is first written.
            Engine(executor).generate(EngineRequest(n, range(n, n + 64 + options.new_tokens), 8) for n in range(8))
            return deployment, executor

        print("mode         text                 plain tok/s  drafting  speed-up  tokens a step  same text")
        row = "{mode:13}{case:21}{plain:11.1f}{drafting:10.1f}{speed_up:9.2f}x{tokens_a_step:15.2f}  {same_text}"
        models = {"ngram": (options.model, None), "small_draft": (options.model, options.small)}
        models |= {"medusa": (options.small, options.heads)} if options.heads else {}
        for mode, (model, additional) in models.items():
            for case in CASES[mode] if mode in options.only.split(",") else ():
                if options.text in (None, case.name):
                    (deployment, plain), (_, drafting) = load(model), load(model, mode, additional)
                    result = {"mode": mode, "case": case.name} | race(deployment, [plain, drafting], case, options)
                    print(row.format(**result), flush=True)
                    yield result


def step_times(executor: Executor, context: int, rounds: int) -> dict[str, float]:
    """Median milliseconds from submitting a step to having its samples, and between steps that are submitted ahead."""
    pages, chunk = array("i", range(pages_for(context + len(TREE)))), executor.limits.prefill_chunk_size
    for start in range(0, context, chunk):
        executor.submit(
            [Span(0, [start % 97] * min(chunk, context - start), start, pages, SamplingParams(), sample=True)]
        )
        executor.collect()
    plain = Span(0, [5], context, pages, SamplingParams(), sample=True)
    tree = Span(0, list(range(5, 5 + len(TREE))), context, pages, SamplingParams(), sample=True, parents=TREE)

    def timed(span: Span, ahead: bool) -> list[float]:
        ends = []
        if ahead:
            executor.submit([span])
        for _ in range(12):
            executor.submit([span])
            executor.collect()
            if span.parents:
                executor.keep(span, KEPT)
            ends.append(time.perf_counter())
        if ahead:
            executor.collect()
        return [1e3 * (later - earlier) for earlier, later in itertools.pairwise(ends[1:])]

    kinds = {"plain_ms": (plain, False), "ahead_ms": (plain, executor.overlap_scheduling), "verify_ms": (tree, False)}
    times = {name: list[float]() for name in kinds}
    for _ in range(rounds):
        for name, kind in kinds.items():
            times[name] += timed(*kind)
    return {name: statistics.median(values) for name, values in times.items()}


def engine_times(executor: Executor, context: int, rounds: int) -> dict[str, float]:
    """Median milliseconds for the engine's plain step, and for one in which it also drafts and verifies."""
    prompt, draft_tokens = list(range(context)), len(TREE) - 1

    def run(speculator: Speculator | None) -> tuple[list[int], list[tuple[float, int]]]:
        """The text, and each whole step's milliseconds and tokens."""
        engine, text, ends = Engine(executor, prefix_cache=False, speculator=speculator), list(prompt), []
        engine.add(EngineRequest(0, prompt, ENGINE_TOKENS))
        while engine.busy:
            if generated := engine.step().tokens:
                ends.append((time.perf_counter(), engine.scheduler.stats.drafted_tokens, len(generated)))
                text += [token for _, token, _ in generated]
        return text, [
            (1e3 * (end - began), tokens)
            for (began, before, _), (end, after, tokens) in itertools.pairwise(ends)
            if after - before == (draft_tokens if speculator else 0)
        ]

    plain, drafting = [], []
    for _ in range(rounds):
        text, steps = run(None)
        plain += steps
        replay = Replay(make_proposer(executor), text)
        drafting += run(Speculator(replay, executor.limits, draft_length=draft_tokens, device="cuda"))[1]
    return {
        "engine_plain_ms": statistics.median(ms for ms, _ in plain),
        "engine_drafting_ms": statistics.median(ms for ms, _ in drafting),
        "tokens_a_step": statistics.mean(tokens for _, tokens in drafting),
    }


def verify(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    contexts = [int(size) for size in options.contexts.split(",")]
    deployment = prepare(
        options.model,
        model_lib=options.model_lib,
        device=options.device,
        quantization=options.quantization,
        random_weights=True,
        overrides={"max_total_seq_length": max(contexts) + 2 * ENGINE_TOKENS, "spec_draft_length": len(TREE) - 1},
        speculative_mode="ngram",
    )
    print(f"Milliseconds for a plain step and for {len(TREE)} tokens")
    print("context  waited for  submitted ahead  tokens  over waited  over ahead  engine: plain  drafting  ratio")
    row = "{context:7}{plain_ms:12.3f}{ahead_ms:17.3f}{verify_ms:8.3f}{over_plain:12.2f}x{over_ahead:11.2f}x"
    row += "{engine_plain_ms:15.3f}{engine_drafting_ms:10.3f}{in_engine:6.2f}x"
    with contextlib.closing(Executor(deployment)) as executor:
        for context in contexts:
            result = {"context": context} | step_times(executor, context, options.rounds)
            result |= engine_times(executor, context, -(-options.rounds // 2))
            result |= {f"over_{kind}": result["verify_ms"] / result[f"{kind}_ms"] for kind in ("plain", "ahead")}
            result["in_engine"] = result["engine_drafting_ms"] / result["engine_plain_ms"]
            print(row.format(**result), flush=True)
            yield result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    cpu, gpu = commands.add_parser("cpu"), commands.add_parser("verify")
    cpu.set_defaults(run=on_cpu)
    cpu.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    cpu.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft, and the heads' model")
    cpu.add_argument("--heads")
    cpu.add_argument("--only", default=",".join(CASES), help="modes, with commas between them")
    cpu.add_argument("--text", help="only the case of this name")
    cpu.add_argument("--rounds", type=int, default=4)
    cpu.add_argument("--new-tokens", type=int, default=96)
    cpu.add_argument("--temperature", type=float, default=0.0)
    gpu.set_defaults(run=verify)
    gpu.add_argument("--model", default=Path(__file__).parent / "llama-3-8b")
    gpu.add_argument("--model-lib", type=Path)
    gpu.add_argument("--quantization", default="q4f16_1")
    gpu.add_argument("--device", default="cuda")
    gpu.add_argument("--contexts", default="512,4096")
    gpu.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    print(json.dumps(list(options.run(options))))


if __name__ == "__main__":
    main()
