"""Text that a model writes itself, with the hidden state behind each token: what Medusa heads learn from."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from llmc.compiler.convert.heads.fit import Text
from llmc.config import TEMPLATE_FILE
from llmc.errors import LlmcError
from llmc.offline.windows import folder_tokenizer
from llmc.progress import tracked
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.frontend.chat_prompt import ChatPrompts
from llmc.runtime.frontend.conversation import Message
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import EngineRequest, longest_sequence
from llmc.runtime.messages.step import SamplingParams

BATCH = 32
ANSWER_TOKENS = 160  # many short answers teach more than a few long ones
TEMPERATURE = 0.3  # nearly what greedy decoding will meet, with fewer loops
REQUESTS = (
    "What is {}?",
    "Explain {} to a child.",
    "How does {} affect {}?",
    "What is the difference between {} and {}?",
    "Give me five tips about {}.",
    "Write a short story about {} and {}.",
    "Write an email to a colleague about {}.",
    "Write a Python function that deals with {}.",
    "Tell me about the history of {}.",
    "Why is {} important?",
    "What are the pros and cons of {}?",
    "How do I get started with {}? Go step by step.",
    "I have a problem with {}. What should I do?",
    "Make up a math problem about {}, and solve it.",
    "Can you recommend something related to {}?",
    "Describe {} in a few sentences.",
)


def made_up_requests(tokenizer: Tokenizer, vocabulary: int) -> Iterator[str]:
    """Without end. Their subjects are the vocabulary's longer words."""
    pieces = [tokenizer.piece(token).decode(errors="ignore") for token in range(vocabulary)]
    words, rng = [piece for piece in pieces if re.fullmatch(r" [^\W\d_]{6,}", piece)] or pieces, random.Random(0)
    for request in itertools.cycle(REQUESTS):
        yield request.format(rng.choice(words).strip(), rng.choice(words).strip())


def _engine_requests(deployment: Deployment, requests: list[str] | None, longest: int) -> Iterator[EngineRequest]:
    config, tokenizer = deployment.config, folder_tokenizer(deployment.folder, deployment.name)
    chat = ChatPrompts(deployment.folder, config, tokenizer) if (deployment.folder / TEMPLATE_FILE).exists() else None

    def encode(request: str) -> list[int]:
        if chat:
            return tokenizer.encode_with_typed(chat.render([Message(role="user", content=request)], (), {}))
        return tokenizer.encode(request, add_special_tokens=True)

    given = [encode(request) for request in requests or ()]
    if given and (length := max(map(len, given))) >= longest:
        raise LlmcError(f"one of the prompts has {length} tokens, and the limit is {longest - 1}. Shorten it.")
    prompts = itertools.cycle(given) if given else map(encode, made_up_requests(tokenizer, config.tokenizer_size))
    for number, prompt in enumerate(prompts):
        sampling = SamplingParams(seed=number, temperature=TEMPERATURE)
        yield EngineRequest(number, prompt, ANSWER_TOKENS, sampling, frozenset(config.stop_token_ids))


def write_text(deployment: Deployment, executor: Executor, requests: list[str] | None, count: int) -> Text:
    """`count` tokens of answers to `requests`, which are taken in turn for as long as needed."""
    executor.overlap_scheduling = False  # a step's states are read before the next overwrites them
    engine, engine_requests = (
        Engine(executor),
        _engine_requests(deployment, requests, longest_sequence(executor.limits)),
    )
    scheduler, states = engine.scheduler, np.empty((count, deployment.metadata.hidden_size), np.float32)

    def generated() -> Iterator[tuple[int, int, np.ndarray]]:
        barren = 0
        while barren < 100 * BATCH:
            while len(scheduler.running) + len(scheduler.waiting) < executor.limits.max_num_sequence:
                engine.add(next(engine_requests))
            step_output = engine.step()
            if step_output.failed:
                raise LlmcError(f"{deployment.name} failed to write: {step_output.failed[0][1]}")
            by_index, barren = executor.features(), barren + len(step_output.finished)
            for answer, token, _ in step_output.tokens:
                if sequence := scheduler.running.get(answer):  # nothing follows an answer's last token
                    barren = 0
                    yield answer, token, by_index[sequence.seq_index]
        raise LlmcError(f"{deployment.name} ends every answer at once. Give it other --prompts.")

    answers, tokens = defaultdict(list), np.empty(count, np.int64)
    for row, (answer, token, state) in enumerate(tracked(itertools.islice(generated(), count), "Writing text", count)):
        answers[answer].append(row)
        tokens[row], states[row] = token, state
    return Text(states, tokens, list(answers.values()))
