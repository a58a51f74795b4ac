"""Layers of different shapes in one model."""

import numpy as np
import pytest
import torch

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.convert.writer import writing_weights
from llmc.compiler.gen_config.config import gen_config
from llmc.compiler.weight_layout import layout
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.files import parse
from llmc.metadata import read_metadata
from llmc.weights import StoredWeights
from tests import parity, tiny
from tests.conftest import Built

OTHER = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 96}


def spliced(build, folder):
    """Layer 0 of the usual tiny model and layer 1 of another shape: converted in `folder`, and in transformers."""
    sources = [build.checkpoint(), build.checkpoint(**OTHER)]
    parts = [folder / "first", folder / "second"]
    configs = [gen_config(str(source), part, "q0f32") for source, part in zip(sources, parts, strict=True)]
    layers = [config.architecture.layer(0) for config in configs]
    arch = Architecture.of_layers(layers, **configs[0].architecture.model_dump(exclude={"kinds", "layers"}))
    configs[0].model_copy(update={"architecture": arch}).save(folder)
    if build.compile_for:
        return None
    for source, part in zip(sources, parts, strict=True):
        convert_weight(str(source), part, "q0f32")
    tensors = layout(arch.weights(), configs[0].quantization)
    with writing_weights(folder, tensors, configs[0].quantization) as write:
        for name in tensors:
            write(name, np.array(StoredWeights(parts[name.startswith("layers.1.")])[name]))

    model, other = map(tiny.reference, sources)
    model.model.layers[1] = layer = other.model.layers[1]

    def own_rope(_, arguments, options):
        positions = torch.arange(arguments[0].shape[1])[None]
        return arguments, options | {"position_embeddings": other.model.rotary_emb(arguments[0], positions)}

    layer.register_forward_pre_hook(own_rope, with_kwargs=True)
    return model


@pytest.mark.parametrize("device", parity.DEVICES)
def test_layers_with_their_own_heads_and_widths_match_transformers(build, tmp_path, device):
    reference, library = spliced(build, tmp_path), build.library(tmp_path, device)
    assert list(ModelConfig.load(tmp_path).architecture.kinds) == ["full_attention", "full_attention_2"]
    assert [group.layers for group in read_metadata(library).cache_groups] == [(0,), (1,)]
    with Built(tmp_path, tmp_path, library, device).executor() as executor:
        assert parity.largest_error(executor, reference) < 1e-3


def test_a_layer_of_no_kind_is_named():
    spec = LayerSpec(mixer=Attention(heads=1, kv_heads=1, head_dim=8), feed_forward=Mlp(intermediate_size=8))
    fields = Architecture.of_layers([spec], vocab_size=8, hidden_size=8).model_dump() | {"layers": ["windowed"]}
    with pytest.raises(LlmcError, match="layers names 'windowed', which is not among the kinds"):
        parse(Architecture, fields, "a config")
