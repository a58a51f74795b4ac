"""Stores a model in the current format, beside transformers' logits for it. Run it once for each new format version:

    python -m tests.compatibility.make_fixture

A fixture that has been released is never written again.
"""

import tempfile
from pathlib import Path

import numpy as np

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.weights import WEIGHTS_VERSION
from tests import foreign, tiny

TOKENS = list(range(100, 124))

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format_{WEIGHTS_VERSION}")
    folder.mkdir()
    # GPTQ in activation order, with biases, has every kind of stored tensor.
    model = tiny.tiny_model("qwen2", hidden_size=64, intermediate_size=128, head_dim=32)
    with tempfile.TemporaryDirectory() as temporary:
        source = str(foreign.save(Path(temporary) / "checkpoint", *foreign.packed(model, "gptq", shuffled=True)))
        convert_weight(source, folder, None)
        gen_config(source, folder, None)
    np.save(folder / "logits.npy", tiny.reference_logits(model, TOKENS))
