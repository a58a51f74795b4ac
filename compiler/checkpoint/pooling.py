"""How a checkpoint embeds or reranks: from its sentence-transformers files, or else as that library would load it."""

import logging
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tensors import file_tensors
from llmc.compiler.families import bert
from llmc.compiler.families.registry import describe
from llmc.compiler.families.settings import Settings
from llmc.config import TEMPLATE_FILE
from llmc.errors import LlmcError
from llmc.files import parse, read_list, read_text
from llmc.pooling import ENCODER_TYPES, MODULES_FILE, InputTemplate, Pooling, Projection, is_classifier
from llmc.quantization.importer import Tensor

log = logging.getLogger(__name__)

_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_MODES = {"cls": "first", "lasttoken": "last", "mean": "mean", "max": "max"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
# sentence-transformers hands these to transformers, where they replace what the other files say.
_ARGUMENTS = [f"{of}_{end}" for of in ("model", "config", "tokenizer", "processor") for end in ("args", "kwargs")]
_HARMLESS_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side"}
_GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")  # they give no token types unless told to
Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]


class _Step(NamedTuple):
    projection: Projection
    read: Callable[[Tensors], Arrays]  # takes the model's tensors, and removes those that it has used


class PooledCheckpoint:
    """`described` is the model without a head, and with the context that the checkpoint allows."""

    def __init__(self, source: Source, config: Settings, context: int | None, model_type: str | None) -> None:
        self._source, self._config = source, config
        source.fetch(_MODEL_FILE, _TRANSFORMER_FILE, "tokenizer_config.json", TEMPLATE_FILE)
        self._model, self._transformer = self._settings(_MODEL_FILE), self._settings(_TRANSFORMER_FILE)
        self._tokenizer = self._settings("tokenizer_config.json")
        self._model.choice("model_type", "SentenceTransformer", "CrossEncoder")
        self._transformer.choice("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
        for key in (key for key in ("query_length", "document_length", "query_expansion") if key in self._transformer):
            self._transformer.refuse(key)
        for arguments in map(self._transformer.section, _ARGUMENTS):
            for key in sorted(arguments.values.keys() - _HARMLESS_ARGUMENTS):
                arguments.refuse(key, "Put it in config.json or tokenizer_config.json, whichever it is for.")
        self.lower_case = self._transformer.flag("do_lower_case", False)
        self._fields: dict[str, Any] = {"task": "embed"}
        self._steps: list[_Step] = []

        self.described = describe(config, context or self._context(model_type), model_type)
        self._read_modules()
        fields = self._fields | self._text_fields() | self._tokenizer_fields() | self._result_fields()
        self.pooling = parse(Pooling, fields, source.name)
        changes = {"tied_embeddings": True, "logit_softcap": 0.0}  # so that no head is stored
        if not self._scores_logits:
            changes["logit_scale"] = 1.0
        self.described = self.described._replace(architecture=self.described.architecture.model_copy(update=changes))

    @property
    def sizes(self) -> dict[str, int]:
        """Fields of ModelConfig. A step takes many texts, each whole unless a decoder pools only its last token."""
        whole = self.pooling.mode != "last" or self.described.architecture.bidirectional
        return {"max_batch_size": 256, "prefill_chunk_size": max(2048, self.described.context_window_size * whole)}

    def split(self, tensors: Mapping[str, Tensor]) -> tuple[Tensors, Arrays]:
        """The tensors of the model without its head, and the projections as the weights file holds them."""
        rest, arch, arrays = dict(tensors), self.described.architecture, Arrays()
        inputs = arch.hidden_size
        for number, (projection, read) in enumerate(self._steps):
            found = {last: array.astype(np.float32) for last, array in read(rest).items()}
            wanted: dict[str, tuple[int, ...]] = {"weight": (projection.outputs, inputs)}
            if projection.bias:
                wanted["bias"] = (projection.outputs,)
            if (shapes := {last: array.shape for last, array in found.items()}) != wanted:
                raise LlmcError(
                    f"projection {number} of {self._source.name} is {shapes}; its config makes it {wanted}."
                )
            arrays |= {f"projections.{number}.{last}": array for last, array in found.items()}
            inputs = projection.outputs
        rest.pop("lm_head.weight", None)
        return bert.with_one_position_table(rest, self.described.text, arch) if arch.bidirectional else rest, arrays

    def _settings(self, name: str) -> Settings:
        return Settings(self._source.json(name), self._source.folder / name)

    def _context(self, model_type: str | None) -> int:
        described = describe(self._config, None, model_type)
        is_encoder = described.model_type in ENCODER_TYPES
        most = bert.positions(described.text) if is_encoder else described.context_window_size
        stated = self._tokenizer.count("model_max_length", most)
        return min(most, self._transformer.count("max_seq_length", stated))

    def _read_modules(self) -> None:
        self._scores_logits = False
        if is_classifier(self._config.values):
            return self._add_classifier()
        if not (path := self._source.find(MODULES_FILE)):
            log.warning(f"Note: {self._source.name} has no {MODULES_FILE}, so its embedding is the mean of its tokens.")
            self._fields["mode"] = "mean"
            return None
        readers = {"Pooling": self._add_pooling, "Dense": self._add_dense, "LogitScore": self._add_logit_score}
        for number, entry in enumerate(read_list(path)):
            module = Settings(entry if isinstance(entry, dict) else {}, path)
            full_name, folder = str(module.values.get("type")), PurePosixPath(str(module.values.get("path")))
            kind = full_name.rpartition(".")[2]
            if not full_name.startswith("sentence_transformers."):
                module.refuse("type")
            if folder.is_absolute() or ".." in folder.parts:
                module.malformed("path", "a folder within the checkpoint")
            pooled = "mode" in self._fields
            if (kind, number) == ("Transformer", 0) or kind == "Dropout":
                continue
            if kind == "Normalize" and pooled:
                self._fields["normalized"] = True
            elif kind in readers and pooled == (kind == "Dense") and "normalized" not in self._fields:
                if not self._source.find(name := str(folder / "config.json")):
                    raise LlmcError(f"{self._source.name} has no {name}, though {MODULES_FILE} lists it. Download it.")
                readers[kind](self._settings(name), folder)
            else:
                module.refuse("type", "It implements a Transformer, then Pooling, any Dense, and Normalize.")
        if "mode" not in self._fields:
            raise LlmcError(
                f"{path} lists no Pooling module. llmc gives one vector for each text, not one for each token."
            )
        return None

    def _add_pooling(self, config: Settings, folder: PurePosixPath) -> None:
        prefix = "pooling_mode_"  # older files have a flag for each mode
        old = [key.removeprefix(prefix) for key, on in config.values.items() if on and key.startswith(prefix)]
        stated = config.values.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in old] or "mean"
        mode = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
        self._fields["mode"] = _MODES[Settings({"pooling_mode": mode}, config.source).choice("pooling_mode", *_MODES)]
        self._fields["pools_prompt"] = config.flag("include_prompt", True)

    def _add_dense(self, config: Settings, folder: PurePosixPath) -> None:
        config.choice("use_residual", False)
        config.choice("module_input_name", "sentence_embedding")
        activation = config.choice(
            "activation_function", "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
        )

        def read(_: Tensors) -> Arrays:
            files = (self._source.find(str(folder / name)) for name in ("model.safetensors", "pytorch_model.bin"))
            if not (path := next(filter(None, files), None)):
                raise LlmcError(f"{self._source.name} has no {folder / 'model.safetensors'}. Download it.")
            return {name.removeprefix("linear."): tensor.read() for name, tensor in file_tensors(path).items()}

        outputs, bias = config.count("out_features"), config.flag("bias", True)
        self._steps.append(_Step(Projection(outputs=outputs, bias=bias, tanh=activation.endswith("Tanh")), read))

    def _add_logit_score(self, config: Settings, folder: PurePosixPath) -> None:
        """A decoder judges by how much likelier its next token is `yes` than `no`. That takes two rows of its head."""
        arch, names = self.described.architecture, self.described.family.weights
        yes, no = config.count("true_token_id", least=0), config.count("false_token_id", -1, least=-1)
        if arch.logit_softcap or arch.bidirectional or max(yes, no) >= arch.vocab_size:
            raise LlmcError(f"{config.source}: llmc scores only with tokens of a decoder whose logits have no cap.")
        kinds = ("head", "embed") if arch.tied_embeddings else ("head",)
        places = [f"{prefix}{names.model[kind]}.weight" for kind in kinds for prefix in names.prefixes]

        def read(tensors: Tensors) -> Arrays:
            if not (head := next(filter(None, map(tensors.get, places)), None)):
                raise LlmcError(f"{self._source.name} has no unquantized {places[-1]}, which its scores come from.")
            rows = head.read()[[yes, no]].astype(np.float32)
            return {"weight": rows[:1] - rows[1:] * (no >= 0)}

        self._fields |= {"task": "rerank", "mode": "last"}
        self._scores_logits = True
        self._steps.append(_Step(Projection(outputs=1), read))

    def _add_classifier(self) -> None:
        config, arch = self._config, self.described.architecture
        if (labels := len(config.section("id2label").values) or config.count("num_labels", 2)) != 1:
            raise LlmcError(
                f"{self._source.name} classifies into {labels} labels. llmc runs rerankers, which have one."
            )
        self._fields |= {"task": "rerank", "mode": "first" if arch.bidirectional else "last"}
        if not arch.bidirectional:
            self._fields["padding_token"] = config.values.get("pad_token_id")
            return self._steps.append(_Step(Projection(outputs=1), _taking("score")))
        is_bert = self.described.model_type == "bert"
        first, second = ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        self._steps.append(_Step(Projection(outputs=arch.hidden_size, bias=True, tanh=True), _taking(first)))
        return self._steps.append(_Step(Projection(outputs=1, bias=True), _taking(second)))

    def _text_fields(self) -> dict[str, Any]:
        prompts = {name: text or "" for name, text in self._model.section("prompts").values.items()}
        if (default := self._model.values.get("default_prompt_name")) is not None and default not in list(prompts):
            self._model.malformed("default_prompt_name", "the name of one of the prompts")
        return {"prompts": prompts, "default_prompt": default, "template": self._template()}

    def _tokenizer_fields(self) -> dict[str, Any]:
        settings = self._tokenizer.values
        if settings.get("truncation_side") == "left":
            log.warning("Note: this tokenizer truncates a text's start. llmc truncates its end, when a request asks.")
        if "model_input_names" in settings:
            return {"types_tokens": "token_type_ids" in str(settings["model_input_names"])}
        return {"types_tokens": settings.get("tokenizer_class") not in _GENERIC_TOKENIZERS}

    def _template(self) -> InputTemplate | None:
        processing = self._transformer.section("processing_kwargs")
        for key in processing.values.keys() - {"chat_template"}:
            processing.refuse(key)
        modalities = self._transformer.section("modality_config")
        if modalities.values or self._fields["task"] == "embed":
            templated = "message" in modalities
        else:  # a classifier as transformers saves it, whose template may be written for reranking
            path = self._source.find(TEMPLATE_FILE)
            text = read_text(path) if path else str(self._tokenizer.values.get("chat_template"))
            templated = any(f"{quote}document{quote}" in text for quote in "'\"")
        in_parts = modalities.section("message").values.get("format") == "structured"
        variables = processing.section("chat_template").values
        return InputTemplate(in_parts=in_parts, variables=dict(variables)) if templated else None

    def _result_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"projections": [step.projection for step in self._steps]}
        if self._fields["task"] == "embed" and self._model.values.get("model_type") != "CrossEncoder":
            return fields | {"dimensions": self._model.values.get("truncate_dim")}
        if not self._steps or self._steps[-1].projection.outputs != 1:
            raise LlmcError(
                f"{self._source.name} gives several scores for a pair. llmc runs rerankers, which give one."
            )
        places = [(self._model, "activation_fn"), (self._config.section("sentence_transformers"), "activation_fn")]
        places.append((self._config, "sbert_ce_default_activation_function"))
        settings, key = next((place for place in places if place[1] in place[0]), places[0])
        activation = settings.choice(key, "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity")
        return fields | {"task": "rerank", "sigmoid": activation.endswith("Sigmoid")}


def _taking(module: str) -> Callable[[Tensors], Arrays]:
    def read(tensors: Tensors) -> Arrays:
        names = {last: f"{module}.{last}" for last in ("weight", "bias")}
        return {last: tensors.pop(name).read() for last, name in names.items() if name in tensors}

    return read
