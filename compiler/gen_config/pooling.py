"""The tokenizer, and any template, of a model that embeds or reranks."""

import logging
from typing import Any

from tokenizers import Tokenizer, normalizers
from tokenizers.implementations import BertWordPieceTokenizer

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.pooling import PooledCheckpoint
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tokenizer import named_tokens
from llmc.compiler.gen_config.text import TextFiles, own_template
from llmc.errors import LlmcError, explained

log = logging.getLogger(__name__)


def read_pooled_text_files(checkpoint: Checkpoint, pooled: PooledCheckpoint, conv_template: str | None) -> TextFiles:
    source, vocab_size = checkpoint.tokenizer_source, checkpoint.described.architecture.vocab_size
    if conv_template:
        raise LlmcError(f"{source.name} does not chat, so it takes no --conv-template. Leave it out.")
    tokenizer, settings = checkpoint.tokenizer()
    tokenizer = tokenizer or _word_pieces(source, settings)
    if tokenizer is None:
        log.warning(f"Note: {source.name} has no tokenizer.json, so inputs will have to be lists of token ids.")
        return TextFiles(None, None, {})
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocab_size:
        raise LlmcError(
            f"the tokenizer of {source.name} has {size} tokens, and the model's vocab_size is {vocab_size}."
        )
    if pooled.lower_case:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    template = own_template(checkpoint, settings, tokenizer) if pooled.pooling.template else None
    if pooled.pooling.template and not template:
        raise LlmcError(f"{source.name} puts its inputs through a chat template, and has none. Download it again.")
    return TextFiles(tokenizer, template, {"template_tokens": named_tokens(settings)})


def _word_pieces(source: Source, settings: dict[str, Any]) -> Tokenizer | None:
    """Older BERT checkpoints have only the vocabulary."""
    if not (path := source.find("vocab.txt")):
        return None
    options: dict[str, Any] = {
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    options["handle_chinese_chars"] = settings.get("tokenize_chinese_chars", True)
    with explained(lambda error: f"cannot read {path} as BERT's vocabulary: {error}."):
        made = BertWordPieceTokenizer(str(path), **options)
    return Tokenizer.from_str(made.to_str())
