"""Gives a vLLM that was started with `--load-format dummy` random weights of the size that llmc's have.

That loader fills only floats, and with tiny ones, so AWQ codes stay zero and activations vanish. A GPU that multiplies
zeros draws less power, and keeps a clock that no real model would get. In the project's folder:

    VLLM_SERVER_DEV_MODE=1 PYTHONPATH=. vllm serve ... --worker-extension-cls benchmarks.vllm_weights.RandomWeights
    curl http://127.0.0.1:9001/collective_rpc -H "Content-Type: application/json" -d '{"method": "randomize"}'

It is for a dense model on vLLM 0.26's Marlin, Machete or FP8 kernels.
"""

import torch

CODE_DEVIATION, FP8_DEVIATION = 16 / 12**0.5, 80


class RandomWeights:
    def randomize(self) -> dict[str, float]:
        """Returns, by the parameters' names, the share of elements that were zero in the last of each name."""
        zeros = {}
        with torch.inference_mode():
            for module in self.get_model().modules():  # type: ignore[attr-defined]
                own = {name: value.data for name, value in module.named_parameters(recurse=False) if value.numel()}
                zeros |= {name: (value.float() == 0).float().mean().item() for name, value in own.items()}
                if own:
                    _fill(own, getattr(module, "input_size_per_partition", 0))
        return zeros


def _fill(own: dict[str, torch.Tensor], columns: int) -> None:
    """In place, since CUDA graphs hold the addresses. Random bits are random in any kernel's layout."""
    if "qweight" in own:
        own["qweight"].random_(-(2**31), 2**31)
        own["scales"].normal_(0, columns**-0.5 / CODE_DEVIATION)
        if own["qzeros"].is_floating_point():  # Machete keeps them times the scales
            own["qzeros"].copy_(-8 * own["scales"])
        else:
            own["qzeros"].fill_(0x88888888 - 2**32)
    elif "weight_scale" in own:
        weight = own["weight"]
        weight.copy_((FP8_DEVIATION * torch.randn(weight.shape, device=weight.device)).clamp(-448, 448))
        own["weight_scale"].fill_(columns**-0.5 / FP8_DEVIATION)
    elif "weight" in own and own["weight"].ndim == 1:
        own["weight"].fill_(1)
    elif "weight" in own:
        own["weight"].normal_(0, own["weight"].shape[1] ** -0.5)
