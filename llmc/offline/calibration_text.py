"""Text that a model samples itself, to be calibrated on."""

import contextlib
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config, read_config
from llmc.config import TEMPLATE_FILE, ModelConfig
from llmc.conv_templates import render
from llmc.errors import LlmcError
from llmc.files import read_text
from llmc.offline.windows import folder_tokenizer, opening_tokens
from llmc.progress import tracked
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.frontend.tokenizer import FileTokenizer
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams

BATCH = 32  # windows sampled at once
LARGE = 4e9  # weights, from which a model writes well enough in 4 bits

# Sampled text starts from these in turn, so that it covers several kinds of writing; None is a random token.
OPENINGS = (None, "The", "import", None, "In", "# ", None, "def", "1.", "#include", None, '"', "Question:", "\n", None)
REQUESTS = ("Explain {}.", "Write a story about {}.", "Write a program about {}.", "Solve a problem about {}.")


def sample_windows(
    model: str, model_type: str | None, folder: Path, device: str, size: int, count: int
) -> list[list[int]]:
    """This needs the whole model at once, so it runs a copy that is quantized without data, in `folder`."""
    weights = sum(spec.size for spec in read_config(model, "q0f16", model_type=model_type).architecture.weights())
    scheme = "q4f16_1" if weights > LARGE else "q8f16_1"
    print(f"The model writes its own calibration text, from a temporary copy in {scheme}.", file=sys.stderr)
    convert_weight(model, folder, scheme, model_type=model_type)
    config = gen_config(model, folder, scheme, model_type=model_type)
    prompts = _prompts(folder, config, folder_tokenizer(folder, model), count)
    limits = {"max_num_sequence": BATCH, "max_total_seq_length": (size + 16) * min(BATCH, count)}
    with contextlib.closing(Executor(prepare(folder, device=device, overrides=limits))) as executor:
        return _sample(executor, prompts, size)


def _prompts(folder: Path, config: ModelConfig, tokenizer: FileTokenizer, count: int) -> list[list[int]]:
    """Every fourth is a chat, if the model has a template."""
    rng, controls = random.Random(0), set(tokenizer.added.values())
    ordinary = [token for token in range(config.tokenizer_size) if token not in controls]
    template = read_text(folder / TEMPLATE_FILE) if (folder / TEMPLATE_FILE).exists() else None
    prompts = []
    for index in range(count):
        token = rng.choice(ordinary)
        if template and index % 4 == 3:
            request = REQUESTS[index // 4 % len(REQUESTS)].format(tokenizer.decode([token]).strip())
            messages = [{"role": "user", "content": request}]
            chat = render(template, messages, add_generation_prompt=True, tools=None, **config.template_tokens)
            prompts.append(tokenizer.encode(chat, add_special_tokens=False))
        else:
            opening = OPENINGS[index % len(OPENINGS)]
            start = tokenizer.encode(opening, add_special_tokens=False) if opening else []
            prompts.append(opening_tokens(tokenizer) + (start or [token]))
    return prompts


def _sample(executor: Executor, prompts: list[list[int]], size: int) -> list[list[int]]:
    """Each prompt, continued to `size` tokens from the model's own distribution."""
    engine, windows = Engine(executor, prefix_cache=False), [prompt[: size - 1] for prompt in prompts]
    for index, window in enumerate(windows):
        engine.add(EngineRequest(index, tuple(window), size - len(window), SamplingParams(seed=index, temperature=1.0)))

    def generated() -> Iterator[tuple[int, int]]:
        while engine.busy:
            step_output = engine.step()
            if step_output.failed:
                raise LlmcError("the model's logits overflow in float16. Use q4bf16_1 for this model.")
            yield from ((index, token) for index, token, _ in step_output.tokens)

    total = sum(size - len(window) for window in windows)
    for index, token in tracked(generated(), "Sampling calibration text", total):
        windows[index].append(token)
    return windows
