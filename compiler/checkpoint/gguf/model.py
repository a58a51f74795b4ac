"""A GGUF file, with what a checkpoint's other files would say."""

from collections import Counter
from dataclasses import replace
from typing import Any, cast

from gguf.constants import LlamaFileType
from tokenizers import Tokenizer

from llmc.architecture import Architecture
from llmc.compiler.checkpoint.gguf import config, tensors, tokenizer
from llmc.compiler.checkpoint.gguf.file import FLOAT_TYPES, read_file
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.families.registry import Described
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.quantization.importer import Tensor
from llmc.weight_format import Dtype

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_SAMPLING["penalty_repeat"] = "repetition_penalty"
_MIXES = {kind.value: kind.name.removeprefix("MOSTLY_").removeprefix("ALL_") for kind in LlamaFileType}


class GgufModel:
    def __init__(self, source: Source) -> None:
        values, self.entries = read_file(source)
        self.keys = Settings(values, source.config_file)
        self._family = config.find_family(values, source.config_file)
        self.config = Settings(config.read_config(values, self.entries, source.config_file), source.config_file)
        # Nothing may be made for sizes that no tensor bears out.
        widest = max(length for entry in self.entries.values() for length in entry.shape)
        if (claimed := self.config.count("num_attention_heads") * self.config.count("head_dim")) > widest:
            raise LlmcError(
                f"{source.config_file} is damaged: its heads claim {claimed:,} rows, and no tensor has them."
            )
        self._bytes: Counter[str] = Counter()
        for entry in self.entries.values():
            self._bytes[entry.type] += entry.nbytes * (len(entry.shape) > 1)

    @property
    def name(self) -> str:
        """Of its weight format, such as gguf_q4_k_m."""
        stated = self.keys.values.get("general.file_type")
        mix = _MIXES.get(stated) if isinstance(stated, int) else None
        return f"gguf_{mix or self._bytes.most_common(1)[0][0]}".lower()

    @property
    def dtype(self) -> Dtype:
        """The scales are float16, but for those of MXFP4, which only bfloat16 holds."""
        usual = FLOAT_TYPES.get(self._bytes.most_common(1)[0][0], "float16")
        return "bfloat16" if "MXFP4" in self._bytes else cast(Dtype, usual)

    @property
    def generation(self) -> dict[str, Any]:
        """What generation_config.json would hold."""
        sampling = {new: self.keys.values.get(f"general.sampling.{old}") for old, new in _SAMPLING.items()}
        return sampling | {"eos_token_id": tokenizer.stop_tokens(self.keys)}

    def open_tensors(self, architecture: Architecture) -> dict[str, Tensor]:
        return tensors.open_tensors(self.entries, architecture)

    def read_tokenizer(self) -> tuple[Tokenizer | None, dict[str, Any]]:
        """With what tokenizer_config.json would hold."""
        return tokenizer.read_tokenizer(self.keys), tokenizer.read_settings(self.keys)

    def renamed(self, described: Described) -> Described:
        """With the file's names for the family's weights."""
        weights = tensors.weight_map(described.family.weights, self.entries, described.architecture)
        rows = tensors.pairs_apart if self._family.adjacent_pairs else None
        weights = replace(weights, layer={**weights.layer, **self._family.names}, qkv_rows=rows)
        return described._replace(family=replace(described.family, weights=weights))
