"""Calibration of experts, each of which sees only some of the text, or none of it."""

import typing

import numpy as np
import pytest
import torch
from transformers.activations import ACT2FN

from llmc.architecture import Experts, Mlp
from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.convert.weights import convert_weight
from llmc.offline import expert_moments
from llmc.offline.routing import ROUTER_LOGITS, chosen_experts
from llmc.weight_specs import Extent
from llmc.weights import StoredWeights
from tests import foreign, parity, tiny
from tests.commands import llmc
from tests.compiler.families.test_families import saved


@pytest.mark.parametrize("case", ["glm4_moe", "gpt_oss"])
def test_an_experts_moments_are_those_of_its_inputs_in_transformers(tmp_path, case, monkeypatch):
    model, checkpoint = saved(case, tmp_path / "in")
    convert_weight(str(checkpoint), tmp_path / "out", "q0f32")
    arch, weights = Checkpoint(str(checkpoint)).described.architecture, StoredWeights(tmp_path / "out")
    x, spec = torch.randn(300, 128, generator=torch.Generator().manual_seed(0)), arch.layer(1).feed_forward
    with torch.no_grad():
        logits, _, chosen = parity.routers(model)[-1](x)
    bias = weights["layers.1.score_bias.weight"] if spec.score_bias else None
    np.testing.assert_array_equal(np.sort(chosen_experts(spec, logits.numpy(), bias)), chosen.sort().values)

    monkeypatch.setattr(expert_moments, "PRIOR", 0)
    moments, theirs = expert_moments.ExpertMoments(spec, 1, weights), model.model.layers[1].mlp.experts
    for part in (slice(0, 100), slice(100, 300)):
        moments.add({"layers.1.experts.up": x[part].numpy(), ROUTER_LOGITS.format(1): logits[part].numpy()})
    expert, modules = int(chosen.flatten().mode().values), {module.name: module for module in arch.weights()}
    own, up = x[(chosen == expert).any(1)], theirs.gate_up_proj[expert].detach()
    inner = theirs._apply_gate(own @ up + theirs.gate_up_proj_bias[expert] if spec.expert.bias else own @ up.T).detach()
    for kind, inputs in (("up", own), ("down", inner)):
        ours = moments.of(modules[f"layers.1.experts.{kind}"]._replace(expert=expert))
        np.testing.assert_allclose(ours, inputs.T @ inputs, atol=1e-3)


@pytest.mark.parametrize("activation", typing.get_args(Mlp.model_fields["activation"].annotation))
def test_the_inputs_of_down_follow_every_activation(activation):
    x, up = torch.randn(2, 40, 32, generator=torch.Generator().manual_seed(0))
    spec = Experts(count=1, top_k=1, expert=Mlp(intermediate_size=40, activation=activation, gated=False))
    moments = expert_moments.ExpertMoments(spec, 0, {"layers.0.experts.up.weight": up[None].numpy()})
    moments.add({"layers.0.experts.up": x.numpy(), ROUTER_LOGITS.format(0): np.zeros((40, 1))})
    inner = ACT2FN[activation.replace("_tanh", "_pytorch_tanh")](x @ up.T)
    down = list(spec.weights(Extent(32)))[-1]._replace(expert=0)
    expected = inner.T @ inner + (40 * expert_moments.PRIOR * inner.square().mean(0)).diag()
    np.testing.assert_allclose(moments.of(down), expected, rtol=1e-3, atol=1e-2)


def test_calibration_helps_the_experts_that_it_saw_and_does_no_harm_to_one_that_it_never_did(tmp_path):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    model = tiny.tiny_model("qwen2_moe", **shape, shared_expert_intermediate_size=32)
    mlp, chosen = model.model.layers[0].mlp, []
    with torch.no_grad():  # one input is made a constant, through which the router shuns the last expert
        model.model.embed_tokens.weight.mul_(12.0)[:, 0], mlp.gate.weight[:, 0] = 12.0, torch.tensor([0, 0, 0, -3.0])
    source = foreign.save(tmp_path / "in", model.config.to_dict(), foreign.state_of(model))
    tokens = np.random.default_rng(0).integers(512, size=400).tolist()
    mlp.gate.register_forward_hook(lambda _, x, out: chosen.append((x[0], out[2])))
    tiny.reference_logits(model, tokens)
    ((x, picked),) = chosen
    assert picked.unique().tolist() == [0, 1, 2]

    def outputs(experts, expert):
        with torch.no_grad():
            return experts(x, torch.full((len(x), 1), expert), torch.ones(len(x), 1))

    errors = {}
    for scheme in ("q4f16_1", "q4f16_cal --calibration-tokens 1024"):
        llmc(f"convert_weight {source} --quantization {scheme} -o {tmp_path / 'out'}")
        rounded = tiny.reference(source, tmp_path / "out").model.layers[0].mlp.experts
        errors[scheme] = np.array([(outputs(rounded, n) - outputs(mlp.experts, n)).square().sum() for n in range(4)])
    blind, informed = errors.values()
    assert (informed < 0.8 * blind).all()
