"""What each quantization costs: KL divergence from the float32 model, for llmc's schemes and for llama.cpp's.

python -m benchmarks.quality [--model NAME] [--schemes ...] [--texts ...] [--overrides kv_cache_dtype=fp8]

All are scored on the same tokens against transformers, as `llmc eval` does it. llama.cpp's types, in capitals, need the
`bench` extra, and those that end in +imatrix also its programs llama-imatrix and llama-quantize on the PATH.
Converted models are kept in --folder; delete it after changing a quantizer.
"""

import argparse
import calendar
import configparser
import contextlib
import difflib
import doctest
import heapq
import os
import pprint
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data import topics

import numpy as np
import tvm_ffi

from llmc.compiler.weight_layout import layout, parameter_count, stored_bytes
from llmc.files import read_text, replacing
from llmc.offline.scoring import log_probabilities
from llmc.quantization.schemes import CALIBRATED
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.system.resources import usable_cores

WINDOW = 512
SCHEMES = ("auto", "auto_cal", "q4f16_1", "q4f16_cal", "q8f16_1", "Q4_0", "Q4_K_M")
OPTICKS = Path(tvm_ffi.__file__).parent / "3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"
TEXTS = {
    "manual": lambda: "\n\n".join(text for _, text in sorted(topics.topics.items())),
    "prose": lambda: read_text(OPTICKS)[40000:],  # past the title pages and the definitions
    "code": lambda: read_text(Path(argparse.__file__))[4000:],  # past the opening comment
}


Windows = list[list[int]]
Scores = tuple[float, Iterator[np.ndarray]]  # bits a weight, and blocks of log probabilities


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def calibration_text(folder: Path, tokens: int) -> Path:
    """Prose and code, with at least so many tokens, that share nothing with TEXTS."""
    modules = (difflib, textwrap, statistics, configparser, doctest, calendar, heapq, pprint)
    size = 4 * tokens // len(modules)
    sources = [read_text(Path(module.__file__ or ""))[:size] for module in modules]
    (folder / "calibration.txt").write_text("\n".join([read_text(OPTICKS)[-2 * tokens :], *sources]), encoding="utf-8")
    return folder / "calibration.txt"


def score_llmc(options: argparse.Namespace, scheme: str, windows: Windows) -> Scores:
    converted = options.folder / f"{Path(options.model).name}-{scheme}"
    if not (converted / "llmc-config.json").exists():
        start, flags = time.perf_counter(), ["--quantization", scheme, "-o", converted]
        if scheme in CALIBRATED and (tokens := options.calibration_tokens):
            flags += ["--calibration-text", calibration_text(options.folder, tokens), "--calibration-tokens", tokens]
        run(sys.executable, "-m", "llmc", "convert_weight", options.model, *flags)
        print(f"Converted to {scheme} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        run(sys.executable, "-m", "llmc", "gen_config", options.model, "-o", converted)
    sizes = f"max_num_sequence=1;max_total_seq_length={WINDOW}"
    model = prepare(converted, device=options.device, overrides=";".join(filter(None, (sizes, options.overrides))))
    specs = list(model.config.architecture.weights())
    bits = 8 * stored_bytes(layout(specs, model.config.quantization)) / parameter_count(specs)
    return bits, (block for block, _ in log_probabilities(model, windows, f"Scoring {scheme}"))


def peer_file(options: argparse.Namespace, scheme: str) -> Path:
    from benchmarks.cpu_gguf import make_gguf, write_f16

    path, (kind, informed, _) = options.folder / f"{Path(options.model).name}-{scheme}.gguf", scheme.partition("+")
    if not path.exists() and informed:
        tokens, importance = options.calibration_tokens or 16384, options.folder / f"{Path(options.model).name}.imatrix"
        with replacing(path) as partial, tempfile.NamedTemporaryFile(dir=options.folder) as whole:
            write_f16(options.model, Path(whole.name))
            text = ["-f", calibration_text(options.folder, tokens), "--chunks", tokens // WINDOW, "-c", WINDOW]
            if not importance.exists():
                run("llama-imatrix", "-m", whole.name, *text, "--no-ppl", "-o", importance)
            run("llama-quantize", "--imatrix", importance, whole.name, partial, kind)
    elif not path.exists():
        make_gguf(options.model, path, kind)
    return path


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def score_peer(options: argparse.Namespace, scheme: str, windows: Windows) -> Scores:
    import llama_cpp

    path, threads = str(peer_file(options, scheme)), int(os.environ.get("OMP_NUM_THREADS", usable_cores()))
    peer = llama_cpp.Llama(path, n_ctx=WINDOW, logits_all=True, n_threads_batch=threads, verbose=False)

    def blocks() -> Iterator[np.ndarray]:
        with contextlib.closing(peer):
            for tokens in windows:
                peer.reset()
                peer.eval(tokens)
                yield log_softmax(peer.scores[WINDOW // 2 : WINDOW - 1])

    return 8 * llama_cpp.llama_model_size(peer.model) / llama_cpp.llama_model_n_params(peer.model), blocks()


def write_reference(model: str, text: str, count: int, path: Path) -> None:
    """The windows, and transformers' float32 log probabilities over their second halves."""
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    stored = network.dtype
    for name, child in network.base_model.named_children():
        if name != "layers":
            child.float()
    network.get_output_embeddings().float()
    for layer in network.base_model.layers:  # one at a time is in float32, which halves the memory
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to(stored) and None)
    windows = torch.tensor(tokens[: count * WINDOW]).view(count, WINDOW)
    with torch.no_grad(), replacing(path) as partial, partial.open("wb") as file:
        logits = network(windows, logits_to_keep=WINDOW // 2, use_cache=False).logits[:, :-1].flatten(0, 1)
        np.savez(file, windows=windows.numpy(), logprobs=logits.log_softmax(1).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--texts", nargs="+", default=list(TEXTS), choices=TEXTS)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--calibration-tokens", type=int, help="so many of a fixed text, not the model's own samples")
    parser.add_argument("--overrides", default="", help="for llmc's rows")
    parser.add_argument("--device", default="cpu", help="likewise")
    parser.add_argument("--folder", type=Path, default=Path("build/quality"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Text | Scheme | Bits a weight | KL | Top-1 agreement |\n|---|---|---|---|---|")
    for name in options.texts:
        if not (kept := options.folder / f"{Path(options.model).name}-{name}-{options.windows}.npz").exists():
            with ProcessPoolExecutor(1) as process:  # which gives its memory back
                process.submit(write_reference, options.model, TEXTS[name]()[:24000], options.windows, kept).result()
        reference = dict(np.load(kept))
        for scheme in options.schemes:
            bits, blocks = (score_peer if scheme[0].isupper() else score_llmc)(
                options, scheme, reference["windows"].tolist()
            )
            divergences, agreements = list[float](), list[bool]()
            for ours in blocks:
                theirs = reference["logprobs"][len(divergences) :][: len(ours), : ours.shape[1]]
                divergences.extend((np.exp(theirs) * (theirs - ours)).sum(1, dtype=np.float64))
                agreements.extend(ours.argmax(1) == theirs.argmax(1))
            kl, error = np.mean(divergences), np.std(divergences) / len(divergences) ** 0.5
            print(
                f"| {name} | {scheme} | {bits:.2f} | {kl:.4f} ± {error:.4f} | {np.mean(agreements):.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
