"""A checkpoint of any kind, opened as far as its config."""

from pathlib import Path

from llmc.compiler.checkpoint import mlc, tensors
from llmc.compiler.checkpoint.encoder_modules import EncoderModules
from llmc.compiler.checkpoint.importers import choose_format, find_importer
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.families.registry import VISION_FAMILIES, describe, describe_vision
from llmc.compiler.families.settings import Settings
from llmc.config import MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import nearest_existing
from llmc.quantization.importer import Importer
from llmc.weight_format import WeightFormat


class Checkpoint:
    """`context` and `model_type` replace the config's own."""

    def __init__(self, model: str, context: int | None = None, model_type: str | None = None) -> None:
        self.source = Source(model)
        self.config = Settings(self.source.config(), self.source.config_file)
        self.is_mlc = self.source.config_file.name == MLC_CONFIG
        self.sizes = mlc.sizes(self.config) if self.is_mlc else {}  # fields of ModelConfig
        self.importer: Importer | None
        if self.is_mlc:
            context = context or self.sizes.get("context_window_size")
            described = describe(mlc.checkpoint_config(self.config), context, model_type)
            self.described = described._replace(family=mlc.renamed(described.family, described.model_type))
            self.importer = mlc.importer(self.config)
        elif (kind := str(model_type or self.config.values.get("model_type"))) in VISION_FAMILIES:
            self.described = describe_vision(self.config, self._image_processor(), context, kind)
            self.importer = find_importer(self.source, self.config) or find_importer(self.source, self.described.text)
        else:
            self.described = describe(self.config, context, model_type)
            self.importer = find_importer(self.source, self.config)

    def format(self, quantization: str | None, embedding_bits: int | None) -> WeightFormat:
        return choose_format(self.importer, quantization, self.described.architecture.tied_embeddings, embedding_bits)

    def modules(self, weights: Source | None = None) -> Modules:
        """Download the weights if need be, and check their names and shapes. `weights` is another place for them."""
        source = weights or self.source
        found = mlc.open_tensors(source) if self.is_mlc else tensors.open_tensors(source)
        architecture, vision_source = self.described.architecture, self.described.vision_source
        encoder = EncoderModules(source.name, found, vision_source, architecture.hidden_size) if vision_source else None
        return Modules(source.name, found, self.described.family, architecture, self.importer, encoder)

    def check_output(self, output: Path) -> None:
        existing = nearest_existing(output)
        if not existing.is_dir():
            raise LlmcError(f"{existing} is a file. Give a folder to -o.")
        if output.exists() and output.samefile(self.source.folder):
            raise LlmcError(f"{output} is the checkpoint's own folder, whose files would be replaced. Choose another.")

    def _image_processor(self) -> Settings:
        """transformers 5 saves it inside the processor's config; before, it had a file of its own."""
        whole, own = "processor_config.json", "preprocessor_config.json"
        self.source.fetch(whole, own)
        processor = Settings(self.source.json(whole), self.source.folder / whole)
        if "image_processor" in processor:
            return processor.section("image_processor")
        return Settings(self.source.json(own), self.source.folder / own)
