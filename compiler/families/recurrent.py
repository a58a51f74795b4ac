"""What the families with recurrent layers share: those layers' configs, and how checkpoints lay them out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llmc.abi import CONV_TAPS
from llmc.compiler.families.family import Layout
from llmc.compiler.families.settings import Settings
from llmc.recurrent import Mamba2, Recurrent


def conv_layout(channels: np.ndarray, taps: int = CONV_TAPS) -> Layout:
    """`channels` has the checkpoint's channel for each stored one."""
    return Layout([(len(channels), 1, taps)], (channels * taps + np.arange(taps)[:, None]).ravel())


def channel_count(mixer: Recurrent) -> int:
    return sum(extent.length for extent in mixer.channels)


def read_mamba(config: Settings, limit_key: str = "time_step_limit", **fields: Any) -> Mamba2:
    limits = config.values.get(limit_key) or [0.0, math.inf]
    if isinstance(limits, list):  # JSON has no infinity, so transformers may write an object
        limits = [math.inf if limit == {"__float__": "Infinity"} else limit for limit in limits]
    numbers = isinstance(limits, list) and len(limits) == 2 and all(isinstance(x, int | float) for x in limits)
    if not (numbers and 0 <= limits[0] < limits[1]):
        config.malformed(limit_key, "the least and the largest time step")
    return Mamba2(dt_min=limits[0], dt_max=limits[1] if math.isfinite(limits[1]) else 0.0, **fields)


def mamba_names(module: str) -> dict[str, str]:
    names = {"recurrent.in": "in_proj", "recurrent.out": "out_proj", "conv": "conv1d", "conv_bias": "conv1d.bias"}
    names |= {"a_log": "A_log", "dt_bias": "dt_bias", "skip": "D", "output_scale": "norm"}
    return {kind: f"{module}.{name}" for kind, name in names.items()}


def _mamba_channels(mixer: Recurrent) -> np.ndarray:
    """A checkpoint has x, B and C, which are the values, the keys and the queries."""
    x, b, c = np.split(np.arange(channel_count(mixer)), [mixer.values.length, -mixer.keys.length])
    return np.concatenate([c, b, x])


def _mamba_input(mixer: Recurrent) -> Layout:
    """A checkpoint has z, then the channels, and then dt."""
    rows = np.arange(mixer.values.length + channel_count(mixer) + mixer.heads)
    z, channels, dt = np.split(rows, [mixer.values.length, -mixer.heads])
    return Layout([(len(rows),)], np.concatenate([channels[_mamba_channels(mixer)], z, dt]))


MAMBA_LAYOUTS: Mapping[str, Any] = {
    "recurrent.in": _mamba_input,
    "conv": lambda mixer: conv_layout(_mamba_channels(mixer)),
    "conv_bias": lambda mixer: Layout([(channel_count(mixer),)], _mamba_channels(mixer)),
}
