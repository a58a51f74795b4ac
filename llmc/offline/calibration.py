"""Calibrates q4f16_cal: compiles the unquantized model, and measures each matrix's inputs as text runs through it."""

import contextlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llmc.architecture import Experts
from llmc.compiler.compile import compile_library
from llmc.compiler.convert.weights import Fit, convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.config import TEMPLATE_FILE, ModelConfig
from llmc.conv_templates import render
from llmc.errors import LlmcError
from llmc.files import read_text
from llmc.offline.expert_moments import ExpertMoments
from llmc.offline.windows import chunks, cut_windows, folder_tokenizer, opening_tokens
from llmc.progress import tracked
from llmc.quantization import calibrated
from llmc.quantization.quantized import Quantized
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.frontend.tokenizer import FileTokenizer
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from llmc.runtime.system.resources import available_host_memory
from llmc.targets import choose_target
from llmc.weight_specs import WeightSpec
from llmc.weights import StoredWeights

WINDOW = 512
BATCH = 32  # windows sampled at once
CHUNK = 256  # tokens in a step, for each of which the inputs of every layer are held

# Sampled text starts from these in turn, so that it covers several kinds of writing; None is a random token.
OPENINGS = (None, "The", "import", None, "In", "# ", None, "def", "1.", "#include", None, '"', "Question:", "\n", None)
REQUESTS = ("Explain {}.", "Write a story about {}.", "Write a program about {}.", "Solve a problem about {}.")


@contextlib.contextmanager
def calibrating(model: str, output: Path, text_file: Path | None, tokens: int, model_type: str | None) -> Iterator[Fit]:
    text = read_text(text_file) if text_file else None
    with _scratch_folder(output) as temporary:
        folder = Path(temporary)
        config = gen_config(model, folder, "q0f16", model_type=model_type, prefill_chunk_size=CHUNK)
        tokenizer = folder_tokenizer(folder, model)
        size = min(WINDOW, config.context_window_size, tokens)
        count = -(-tokens // size)
        windows = None if text is None else cut_windows(tokenizer, text, size, count)
        if windows == []:
            raise LlmcError(f"{text_file} has fewer than {size} tokens. Give more text, or leave the flag out.")
        convert_weight(model, folder, "q0f16", model_type=model_type)
        if config.architecture.tied_embeddings and StoredWeights(folder).has_head:  # the config follows the weights
            config = gen_config(model, folder, "q0f16", model_type=model_type, prefill_chunk_size=CHUNK)
        compile_library(config, choose_target("cpu"), folder / "lib.so", capture="*")
        limits = {
            "max_num_sequence": BATCH,
            "max_total_seq_length": (size + 16) * (1 if windows else min(BATCH, count)),
        }
        executor = Executor(prepare(folder, model_lib=folder / "lib.so", device="cpu", overrides=limits))
        with contextlib.closing(executor):
            windows = windows or _sample(executor, _prompts(folder, config, tokenizer, count), size)
            yield Calibrator(executor, config, windows, available_host_memory() // 3).fit


def _scratch_folder(output: Path) -> tempfile.TemporaryDirectory[str]:
    """For the unquantized model. It is on the output's disk, as the system's temporary one is often too small."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".calibrating-", dir=output)
    except OSError as error:
        raise LlmcError(f"cannot write in {output}: {error.strerror}.") from error


class Calibrator:
    """Fits matrices in layer order. The text runs again for each run of layers whose moments fit in `memory` bytes."""

    def __init__(self, executor: Executor, config: ModelConfig, windows: list[list[int]], memory: int) -> None:
        self._executor, self._windows, self._memory = executor, windows, memory
        self._arch, self._weights = config.architecture, StoredWeights(executor.deployment.folder)
        self._matrices = [module for module in self._arch.weights() if module.is_matrix and module.quantizable]
        self._moments: dict[str, np.ndarray] = {}
        self._experts: dict[int | None, ExpertMoments] = {}  # by layer

    def fit(self, module: WeightSpec, matrix: np.ndarray) -> Quantized:
        measured = module.layer in self._experts if module.experts else module.name in self._moments
        if not measured:
            self._measure(module)
        moments = self._experts[module.layer].of(module) if module.experts else self._moments.pop(module.name)
        if not np.isfinite(moments).all():
            raise LlmcError(f"the inputs of {module.name} overflow in float16. Use q4bf16_1 for this model.")
        if module.heads:
            return Quantized.stack(list(map(calibrated.quantize, np.split(matrix, module.heads), moments)))
        return calibrated.quantize(matrix, moments)

    def _measure(self, first: WeightSpec) -> None:
        """The inputs of `first`, and of as many of the matrices after it as there is room for."""
        self._moments, self._experts, room, layers = {}, {}, self._memory, list[int]()
        for module in self._matrices[self._matrices.index(first._replace(expert=None)) :]:
            if module.layer is None or (module.experts and module.layer in self._experts):
                continue
            columns, block = module.shape[1], self._arch.layer(module.layer).feed_forward
            stack = (module.heads,) if module.heads else ()
            room -= (
                4 * columns * (columns * (module.heads or 1) + (sum(map(len, self._windows)) if module.experts else 0))
            )
            if room < 0 and layers:
                break
            layers.append(module.layer)
            if module.experts and isinstance(block, Experts):
                self._experts[module.layer] = ExpertMoments(block, module.layer, self._weights)
            else:
                self._moments[module.name] = np.zeros((*stack, columns, columns), np.float32)
        for window in tracked(self._windows, f"Measuring the inputs of layers {layers[0]} to {layers[-1]}"):
            for span in chunks(window, 0, len(window), self._executor.limits):
                inputs = self._executor.capture([span])
                for name, moments in self._moments.items():
                    calibrated.add_moments(moments, inputs[name])
                for experts in self._experts.values():
                    experts.add(inputs)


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
