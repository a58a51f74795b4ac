"""What each quantization costs: KL divergence from the float32 model, for llmc's schemes and for llama.cpp's.

python -m benchmarks.quality [--model NAME] [--schemes ...] [--texts ...] [--overrides kv_cache_dtype=fp8]

llmc's rows come from `llmc eval`. llama.cpp's, which need the `bench` extra, are scored on the same tokens.
Converted models are kept in --folder; delete it after changing a quantizer.
"""

import argparse
import ctypes
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data import topics

import numpy as np
import tvm_ffi

from llmc.files import read_text, replacing

WINDOWS, WINDOW = 8, 512
PEERS = ("Q4_0", "Q4_K_M")
SCHEMES = ("q4f16_1", "q4f16_cal", "q8f16_1", *PEERS)
OPTICKS = Path(tvm_ffi.__file__).parent / "3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"
TEXTS = {
    "manual": lambda: "\n\n".join(text for _, text in sorted(topics.topics.items())),
    "prose": lambda: read_text(OPTICKS)[40000:],  # past the title pages and the definitions
    "code": lambda: read_text(Path(argparse.__file__))[4000:],  # past the opening comment
}


def llmc(*arguments: object) -> str:
    command = [sys.executable, "-m", "llmc", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score_llmc(model: str, scheme: str, text: Path, folder: Path, overrides: str = "") -> dict[str, float]:
    converted = folder / f"{Path(model).name}-{scheme}"
    if not (converted / "llmc-config.json").exists():
        start = time.perf_counter()
        llmc("convert_weight", model, "--quantization", scheme, "-o", converted)
        print(f"Converted to {scheme} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        llmc("gen_config", model, "-o", converted)
    flags = ("--text", text, "--reference", model, "--device", "cpu", "--overrides", overrides, "--json")
    return json.loads(llmc("eval", converted, *flags))


def peer_file(model: str, scheme: str, folder: Path) -> Path:
    import llama_cpp

    from benchmarks.cpu_gguf import write_f16

    path = folder / f"{Path(model).name}-{scheme}.gguf"
    if not path.exists():
        with replacing(path) as partial, tempfile.NamedTemporaryFile(dir=folder) as unquantized:
            write_f16(model, Path(unquantized.name))
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{scheme}")
            if llama_cpp.llama_model_quantize(unquantized.name.encode(), bytes(partial), ctypes.byref(params)):
                raise SystemExit(f"llama.cpp could not quantize {model}")
    return path


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@functools.lru_cache(maxsize=1)
def reference(model: str, text: Path) -> list[tuple[list[int], np.ndarray]]:
    """Each window's tokens, and transformers' float32 log probabilities over its second half."""
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(read_text(text), verbose=False)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    windows = torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)
    with torch.no_grad():
        return [
            (window[0].tolist(), log_softmax(network(window, logits_to_keep=WINDOW // 2).logits[0, :-1].numpy()))
            for window in windows
        ]


def score_peer(model: str, scheme: str, text: Path, folder: Path) -> dict[str, float]:
    import llama_cpp
    import torch

    path, threads = str(peer_file(model, scheme, folder)), torch.get_num_threads()
    peer = llama_cpp.Llama(path, n_ctx=WINDOW, logits_all=True, n_threads_batch=threads, verbose=False)
    divergences, agreements = [], []
    for tokens, theirs in reference(model, text):
        peer.reset()
        peer.eval(tokens)
        ours = log_softmax(peer.scores[WINDOW // 2 : WINDOW - 1])
        divergences.append((np.exp(theirs) * (theirs - ours)).sum(1, dtype=np.float64))
        agreements.append(ours.argmax(1) == theirs.argmax(1))
    bits = 8 * llama_cpp.llama_model_size(peer.model) / llama_cpp.llama_model_n_params(peer.model)
    peer.close()
    each = np.concatenate(divergences)
    report = {"kl": each.mean(), "kl_standard_error": each.std() / len(each) ** 0.5}
    return report | {"bits_per_weight": bits, "top1_agreement": np.mean(agreements)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--texts", nargs="+", default=list(TEXTS), choices=TEXTS)
    parser.add_argument("--overrides", default="", help="for llmc's rows")
    parser.add_argument("--folder", type=Path, default=Path("build/quality"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Text | Scheme | Bits a weight | KL | Top-1 agreement |\n|---|---|---|---|---|")
    for name in options.texts:
        text = options.folder / f"{name}.txt"
        text.write_text(TEXTS[name]()[:24000], encoding="utf-8")
        for scheme in options.schemes:
            score = score_peer if scheme in PEERS else functools.partial(score_llmc, overrides=options.overrides)
            row = score(options.model, scheme, text, options.folder)
            figures = "{bits_per_weight:.2f} | {kl:.4f} ± {kl_standard_error:.4f} | {top1_agreement:.1%}"
            print(f"| {name} | {scheme} | {figures.format(**row)} |", flush=True)


if __name__ == "__main__":
    main()
