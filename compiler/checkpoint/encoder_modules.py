"""A checkpoint's tensors seen as the vision encoder's modules: found, checked, fused, and with constants folded in."""

from collections.abc import Mapping

import numpy as np

from llmc.compiler.families.registry import VisionSource
from llmc.errors import LlmcError
from llmc.quantization.importer import Tensor
from llmc.weight_specs import WeightSpec


class EncoderModules:
    """Building one checks every name and shape, and reads no weights."""

    def __init__(
        self, name: str, tensors: Mapping[str, Tensor], vision_source: VisionSource, decoder_width: int
    ) -> None:
        self.architecture, self._map = vision_source.vision.encoder, vision_source.family.weights
        self._tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        self.all = list(self.architecture.weights(decoder_width))
        wanted = {key: shape for module in self.all for key, shape in self._shapes(module).items()}
        for key, shape in wanted.items():
            if key not in self._tensors:
                raise LlmcError(
                    f"{name} has no tensor {key}. Check that the download is whole, and that the config came with "
                    "these weights. The vision encoder must not be quantized."
                )
            if tuple(size for size in self._tensors[key].shape if size != 1) != shape:
                raise LlmcError(
                    f"{key} is {list(self._tensors[key].shape)}, but vision_config makes it {list(shape)}. "
                    "Use the config that came with these weights."
                )
        stated = vision_source.settings.count("num_hidden_layers", self.architecture.num_layers)
        skipped = map(self._map.layer_prefix.format, range(self.architecture.num_layers, stated))
        harmless = (*self._map.unused, *skipped)
        for key in sorted(self._tensors.keys() - wanted.keys()):
            if key.startswith(self._map.roots) and not key.startswith(harmless):
                raise LlmcError(
                    f"{name} has {key}, for which its vision_config has no place. Check num_hidden_layers and the "
                    "bias keys; otherwise llmc lacks this architecture."
                )

    def origin(self, module: WeightSpec) -> str:
        return self._map.positions if module.kind == "places" else " or ".join(self._sources(module))

    def read(self, module: WeightSpec) -> dict[str, np.ndarray]:
        """Its `weight` and any `bias`, in float32."""
        if module.kind == "places":
            return {"weight": self._places().ravel()}
        arrays = {
            last: np.concatenate([self._read(f"{source}.{last}") for source in self._sources(module)])
            for last in (["weight", "bias"] if module.bias else ["weight"])
        }
        arrays["weight"] = arrays["weight"].reshape(module.shape)
        if scale := self._scale(module):
            factors = self._read(scale)
            return {"weight": arrays["weight"] * factors[:, None], "bias": arrays["bias"] * factors}
        return arrays

    def _places(self) -> np.ndarray:
        """All that is added to the patches' products. The class token is a patch of zeros."""
        arch = self.architecture
        places = self._read(self._map.positions).reshape(arch.positions, -1)
        places[int(arch.class_token) :] += self._read(f"{self._map.model['patches']}.bias")
        if arch.class_token:
            places[0] += self._read(self._map.class_token).ravel()
        return places

    def _read(self, key: str) -> np.ndarray:
        array = self._tensors[key].read()
        if array.dtype.kind in "iub":
            raise LlmcError(f"{key} holds {array.dtype}. Use a checkpoint whose vision encoder is not quantized.")
        return array.astype(np.float32)

    def _sources(self, module: WeightSpec) -> list[str]:
        if module.layer is None:
            return [self._map.model[module.kind]]
        found, prefix = self._map.layer[module.kind], self._map.layer_prefix.format(module.layer)
        return [prefix + name for name in ([found] if isinstance(found, str) else found)]

    def _scale(self, module: WeightSpec) -> str | None:
        scale = self._map.scales.get(module.kind)
        return scale and self._map.layer_prefix.format(module.layer) + scale

    def _shapes(self, module: WeightSpec) -> dict[str, tuple[int, ...]]:
        """The tensors that make up `module`, each with its shape but for axes of length 1."""
        arch, width = self.architecture, self.architecture.hidden_size
        if module.kind == "places":
            shapes = {self._map.positions: (arch.positions, width), f"{self._map.model['patches']}.bias": (width,)}
            return shapes | ({self._map.class_token: (width,)} if arch.class_token else {})
        sources, shapes = self._sources(module), {}
        rows = module.shape[0] // len(sources)
        columns = (3, arch.patch_size, arch.patch_size) if module.kind == "patches" else module.shape[1:]
        for source in sources:
            shapes[f"{source}.weight"] = (rows, *columns)
            if module.bias:
                shapes[f"{source}.bias"] = (rows,)
        return shapes | ({scale: (rows,)} if (scale := self._scale(module)) else {})
