"""What a model family is: a reader of its config, and a map of its weights onto the decoder's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from llmc.architecture import Architecture, Attention
from llmc.compiler.families.settings import Settings
from llmc.conv_templates.named import Template
from llmc.vision import Vision

VISION_TOWER, MTP_LAYERS = "vision tower", "MTP layers"


class Layout(NamedTuple):
    """How the checkpoint's modules make up a mixer's weight, where they are not simply its extents in order."""

    shapes: Sequence[tuple[int, ...]]  # of each module; of a matrix, without its columns
    rows: np.ndarray | None = None  # for each stored row or element, its place among those of the joined modules
    transposed: bool = False  # of a matrix for each head: once `rows` are picked, each head's block is transposed


@dataclass(frozen=True)
class FusedExperts:
    """The modules that hold all of a layer's experts, along a first axis, in checkpoints that store them so."""

    tensors: Mapping[str, str] = field(default_factory=dict)  # for experts.up and experts.down
    transposed: bool = False  # unquantized, they are [experts, inputs, outputs]
    interleaved: bool = False  # the gate's rows alternate with the others; otherwise they come first


@dataclass(frozen=True)
class WeightMap:
    """Stored names (see `llmc.weights`) to the checkpoint's modules. Several modules are joined along their rows."""

    model: Mapping[str, str]  # embed, positions, norm and head
    layer_prefix: str  # `{}` is the layer's number
    layer: Mapping[str, str | tuple[str, ...]]  # `{}` is an expert's number
    prefixes: tuple[str, ...] = ("model.", "")  # what may come before every name
    foreign: tuple[str, ...] = ()  # tensors whose names hold one of these are not the text model's
    left_out: Mapping[str, str] = field(default_factory=dict)  # likewise, with what the user is told they are
    unread: Callable[[Architecture], Iterable[str]] = lambda _: ()  # likewise, where it depends on the architecture
    layouts: Mapping[str, Callable[[Any], Layout]] = field(default_factory=dict)  # by kind; each takes the mixer's spec
    qkv_rows: Callable[[Attention], np.ndarray] | None = None  # the checkpoint's row for each stored row of qkv
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    fused: FusedExperts = FusedExperts()
    synonyms: Mapping[str, str] = field(default_factory=dict)  # what transformers may save parts of a name as
    drafting_module: str = ""  # marks the layers after the last that only predict further tokens, and are left out


@dataclass(frozen=True)
class Family:
    # Takes the config and the context window that will be served, on which some kinds of RoPE depend.
    read: Callable[[Settings, int], Architecture]
    weights: WeightMap
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that the config leaves out
    keys: Mapping[str, str] = field(default_factory=dict)  # its own names for Llama's config keys
    honours: tuple[str, ...] = ()  # keys that `read` implements, and that other families refuse; see registry.py
    weights_for: Callable[[Settings], WeightMap] | None = None  # replaces `weights`, if they depend on the config
    # For a wrapper of several text models: their families by text_config.model_type. The first is the default.
    text_families: Mapping[str, "Family"] = field(default_factory=dict)

    def key(self, llama_key: str) -> str:
        return self.keys.get(llama_key, llama_key)


@dataclass(frozen=True)
class EncoderMap:
    """The same as WeightMap, for a vision encoder. The checkpoint's names may all have `model.` before them."""

    model: Mapping[str, str]
    positions: str  # a tensor, as are `class_token` and `scales`
    layer_prefix: str
    layer: Mapping[str, str | tuple[str, ...]]
    roots: tuple[str, ...]  # how its names start
    class_token: str = ""
    scales: Mapping[str, str] = field(default_factory=dict)  # what multiplies the outputs of a layer's matrices
    unused: tuple[str, ...] = ()  # how the names of tensors start that may be left unread


@dataclass(frozen=True)
class VisionFamily:
    """An encoder in front of a decoder of some Family."""

    read: Callable[[Settings, Settings], Vision]  # takes the config and the image processor's
    weights: EncoderMap
    text_key: str  # the decoder's section of the config
    text_type: str | None  # its model_type, if it states none
    text_prefixes: tuple[str, ...]  # what may come before its tensors' names
    # For a chat format that is not in the checkpoint's template. Takes the config, and what starts every prompt.
    template: Callable[[Settings, str], Template | None] | None = None
