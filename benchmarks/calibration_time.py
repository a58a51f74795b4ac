"""How long auto_cal takes for each layer of Llama-3-8B's shape, with random weights and tokens. The last line is JSON.

    python -m benchmarks.calibration_time [--layers N] [--device cuda] [--libraries FOLDER] [--compile-for ARCH]

Sampling the text, and writing the final file, are not timed. --compile-for only fills FOLDER.
"""

import argparse
import functools
import json
import shutil
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.gpu_race import SHAPE
from llmc.cli.convert_weight import CALIBRATION_TOKENS
from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.gen_config.config import read_config
from llmc.offline import stages
from llmc.offline.calibration import WINDOW, Calibrator, stage_library
from llmc.offline.calibration_journal import Journal
from llmc.quantization.importer import Tensor
from llmc.targets import choose_target


def random_modules(checkpoint: Checkpoint) -> Modules:
    """Each tensor repeats one pool, whose length is a prime so that no two rows are alike."""
    config, pool = checkpoint.config, np.random.default_rng(0).normal(0, 0.02, 4_000_037).astype(ml_dtypes.bfloat16)
    hidden, inner, vocabulary = map(config.count, ("hidden_size", "intermediate_size", "vocab_size"))
    keys = hidden // config.count("num_attention_heads") * config.count("num_key_value_heads")
    layer = {
        f"self_attn.{n}_proj": (rows, hidden) for n, rows in zip("qkvo", (hidden, keys, keys, hidden), strict=True)
    }
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    matrices = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}
    norms = ["model.norm"]
    for number in range(config.count("num_hidden_layers")):
        matrices |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        norms += [f"model.layers.{number}.{name}_layernorm" for name in ("input", "post_attention")]
    tensors = {
        f"{name}.weight": Tensor(shape, functools.partial(np.resize, pool, shape)) for name, shape in matrices.items()
    }
    tensors |= {f"{name}.weight": Tensor((hidden,), functools.partial(np.ones, hidden)) for name in norms}
    return Modules("random", tensors, checkpoint.described.family, checkpoint.described.architecture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(SHAPE), help="a folder with the config of a Llama with its own head")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--libraries", type=Path, default=Path("dist/bench/calibration"))
    parser.add_argument("--compile-for", metavar="ARCH")
    options = parser.parse_args()
    whole, shape = read_config(options.model, "auto_cal"), (CALIBRATION_TOKENS // WINDOW, WINDOW)
    target = choose_target(options.device, options.compile_for)
    library = stage_library(stages.stage_config(whole, range(1), *shape), target, options.libraries)
    if options.compile_for:
        return
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder, "journal"), "")
        journal.record(windows=np.random.default_rng(0).integers(whole.tokenizer_size, size=shape).tolist())
        shutil.copy(library, journal.folder)
        modules = random_modules(Checkpoint(options.model))
        calibrator = Calibrator(modules, whole, whole.quantization, None, journal, options.device)
        for layer in range(options.layers):
            start = time.perf_counter()
            calibrator.run(range(layer, layer + 1))
            seconds.append(round(time.perf_counter() - start, 1))
            print(f"layer {layer}: {seconds[-1]} s", flush=True)
    minutes = (sum(seconds) + seconds[-1] * (whole.architecture.num_layers - len(seconds))) / 60
    print(json.dumps({"seconds_by_layer": seconds, "minutes_for_all_at_that_rate": round(minutes, 1)}))


if __name__ == "__main__":
    main()
