"""A checkpoint of any kind, opened as far as its config."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from llmc.compiler.checkpoint import mlc, tensors
from llmc.compiler.checkpoint.encoder_modules import EncoderModules
from llmc.compiler.checkpoint.importers import choose_format, find_importer
from llmc.compiler.checkpoint.matrix_formats import format_of
from llmc.compiler.checkpoint.mixed import Mixed
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.checkpoint.peft import PeftAdapter
from llmc.compiler.checkpoint.pooling import PooledCheckpoint
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tokenizer import read_tokenizer, tokenizer_settings
from llmc.compiler.families.registry import VISION_FAMILIES, describe, describe_vision
from llmc.compiler.families.settings import Settings
from llmc.config import MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import nearest_existing
from llmc.hub import ADAPTER_CONFIG
from llmc.pooling import MODULES_FILE, default_scheme, pools
from llmc.quantization.importer import Importer, Tensor
from llmc.weight_format import FLOAT, MatrixFormat, WeightFormat

log = logging.getLogger(__name__)


class Checkpoint:
    """`context` and `model_type` replace the config's own.

    A LoRA adapter is merged into the weights: `adapter`, one in the checkpoint's folder, or `model` itself.
    """

    def __init__(
        self, model: str, context: int | None = None, model_type: str | None = None, adapter: str | None = None
    ) -> None:
        self.source = self.tokenizer_source = Source(model)
        self.adapter = PeftAdapter(self.source) if self.source.find(ADAPTER_CONFIG) else None
        if base := self.source.base:
            self.source = Source(base)
            if not self.tokenizer_source.find("tokenizer.json"):  # a fine-tune may have a chat template of its own
                self.tokenizer_source = self.source
        if adapter and self.adapter:
            raise LlmcError(f"{model} has a LoRA adapter of its own, and only one can be merged. Drop --lora-adapter.")
        if adapter:
            self.adapter = PeftAdapter(Source(adapter))
        self.gguf = None
        if self.source.is_gguf:
            from llmc.compiler.checkpoint.gguf.model import GgufModel  # the gguf package is slow to import

            self.gguf = GgufModel(self.source)
        self.config = self.gguf.config if self.gguf else Settings(self.source.config(), self.source.config_file)
        self.is_mlc = self.source.config_file.name == MLC_CONFIG
        self.sizes = mlc.sizes(self.config) if self.is_mlc else {}  # fields of ModelConfig
        packing: Importer | Mixed | None = None
        self.pooled: PooledCheckpoint | None = None
        self.source.fetch(MODULES_FILE)
        # sentence-transformers saves its own modules beside an adapter, and they replace the base's.
        pooler = self.adapter.source if self.adapter and self.adapter.source.find(MODULES_FILE) else self.source
        if self.gguf:
            self.described = self.gguf.renamed(describe(self.config, context, model_type))
        elif self.is_mlc:
            context = context or self.sizes.get("context_window_size")
            described = describe(mlc.checkpoint_config(self.config), context, model_type)
            self.described = described._replace(family=mlc.renamed(described.family, described.model_type))
            packing = mlc.importer(self.config)
        elif (kind := str(model_type or self.config.values.get("model_type"))) in VISION_FAMILIES:
            self.described = describe_vision(self.config, self._image_processor(), context, kind)
            packing = find_importer(self.source, self.config) or find_importer(self.source, self.described.text)
        elif pools({**self.config.values, "model_type": kind}, pooler.folder):
            self.pooled = PooledCheckpoint(pooler, self.config, context, model_type)
            self.described, self.sizes = self.pooled.described, self.pooled.sizes
            packing = find_importer(self.source, self.config)
        else:
            self.described = describe(self.config, context, model_type)
            packing = find_importer(self.source, self.config)
        self.mixed: Mixed | None = packing if isinstance(packing, Mixed) else None
        self.importer: Importer | None = None if isinstance(packing, Mixed) else packing

    def format(
        self,
        quantization: str | None,
        embedding_bits: int | None,
        modules: Modules | None = None,
        bits_per_weight: float | None = None,
    ) -> WeightFormat:
        """With `modules`, it goes by the tensors where those can differ from the config."""
        own = self.importer.format if self.importer else None
        if self.gguf:
            modules = modules or self.modules()
            own = format_of(self.gguf.name, self.gguf.dtype, modules.all, modules.formats)
        elif self.mixed:
            named = modules or Modules(self.source.name, None, self.described.family, self.described.architecture)
            found = functools.partial(named.formats, of_source=None if modules else self._stated_format)
            own = format_of(self.mixed.name, self.mixed.dtype, named.all, found)
        if self.pooled and not own:
            quantization = quantization or default_scheme(self.described.model_type)
        format = choose_format(
            own, quantization, (modules or self.described).architecture, embedding_bits, bits_per_weight
        )
        if not (self.importer and self.importer.format.quantizes and format.quantizes):
            return format
        if modules:
            return modules.imported_format(format)
        by_head = (spec.name for spec in self.described.architecture.weights() if spec.heads)  # never stay packed
        return format.with_matrices(dict.fromkeys(by_head, FLOAT))

    def modules(self, weights: Source | None = None) -> Modules:
        """Download the weights if need be, and check their names and shapes. `weights` is another place for them."""
        source, architecture, vision_source = (
            weights or self.source,
            self.described.architecture,
            self.described.vision_source,
        )
        if self.gguf:
            found = self.gguf.open_tensors(architecture)
        else:
            found = mlc.open_tensors(source) if self.is_mlc else tensors.open_tensors(source)
        found = self.mixed.gather(found) if self.mixed else found
        found = self._merged(self.adapter, found) if self.adapter else found
        found, projections = self.pooled.split(found) if self.pooled else (found, {})
        encoder = vision_source and EncoderModules(source.name, _plain(found), vision_source, architecture.hidden_size)
        modules = Modules(source.name, found, self.described.family, architecture, self.importer, encoder)
        modules.extras = projections
        return modules

    def tokenizer(self) -> tuple[Tokenizer | None, dict[str, Any]]:
        """With its settings, as tokenizer_config.json has them."""
        if self.gguf:
            return self.gguf.read_tokenizer()
        settings = tokenizer_settings(self.tokenizer_source)
        return read_tokenizer(self.tokenizer_source, settings, self.described.model_type), settings

    def _merged(self, adapter: PeftAdapter, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.importer or self.mixed or self.gguf:
            raise LlmcError(
                f"the LoRA adapter in {adapter.name} cannot be merged into {self.source.name}, which is quantized. "
                "Keep it in a folder of its own, and serve it with --lora-modules."
            )
        log.warning(f"Note: merging the LoRA adapter in {adapter.name} into the weights of {self.source.name}.")
        names = self.described.family.weights
        return adapter.merged_into(found, names.prefixes, names.transposed)

    def _stated_format(self, module: str) -> MatrixFormat:
        assert self.mixed
        prefixes = self.described.family.weights.prefixes
        return self.mixed.rule(*(prefix + module.removeprefix(prefixes[0]) for prefix in prefixes)).format

    def check_output(self, output: Path) -> None:
        existing = nearest_existing(output)
        if not existing.is_dir():
            raise LlmcError(f"{existing} is a file. Give a folder to -o.")
        if output.exists() and any(output.samefile(one.folder) for one in (self.source, self.tokenizer_source)):
            raise LlmcError(f"{output} is the checkpoint's own folder, whose files would be replaced. Choose another.")

    def _image_processor(self) -> Settings:
        """transformers 5 saves it inside the processor's config; before, it had a file of its own."""
        whole, own = "processor_config.json", "preprocessor_config.json"
        self.source.fetch(whole, own)
        processor = Settings(self.source.json(whole), self.source.folder / whole)
        if "image_processor" in processor:
            return processor.section("image_processor")
        return Settings(self.source.json(own), self.source.folder / own)


def _plain(found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With any that are quantized read as floats."""

    def dequantized(tensor: Tensor) -> Tensor:
        return Tensor(tensor.shape, lambda: tensor.read().dequantized())

    return {name: dequantized(tensor) if tensor.format.bits else tensor for name, tensor in found.items()}
