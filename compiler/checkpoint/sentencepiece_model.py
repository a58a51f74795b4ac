"""A SentencePiece `tokenizer.model` as a tokenizer of the tokenizers library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from llmc.errors import LlmcError

SPACE = "▁"


def read_sentencepiece(path: Path, renamed: Mapping[int, str], settings: Mapping[str, Any]) -> Tokenizer:
    """`renamed` gives pieces other texts, as InternLM2 does to make its chat tokens from spare ones."""
    proto = _parse(path)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, type(proto.pieces[0])
    texts = [piece.piece for piece in proto.pieces]
    for index in renamed.keys() & range(len(texts)):
        if renamed[index] not in texts:
            texts[index] = renamed[index]
    unknown = next((index for index, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN), 0)

    if trainer.model_type == trainer.BPE:
        mergeable = [
            (text, piece) for text, piece in zip(texts, proto.pieces, strict=True) if piece.type == kinds.NORMAL
        ]
        merges = merges_of([text for text, piece in sorted(mergeable, key=lambda pair: -pair[1].score)])
        vocabulary = {text: index for index, text in enumerate(texts)}
        model = models.BPE(
            vocabulary, merges, unk_token=texts[unknown], fuse_unk=True, byte_fallback=trainer.byte_fallback
        )
        tokenizer = Tokenizer(model)
    elif trainer.model_type == trainer.UNIGRAM:
        scored = [(text, piece.score) for text, piece in zip(texts, proto.pieces, strict=True)]
        tokenizer = Tokenizer(models.Unigram(scored, unknown, trainer.byte_fallback))
    else:
        raise LlmcError(f"{path} is a word or character model; llmc reads BPE and unigram. Add a tokenizer.json.")

    # SentencePiece puts a space before each text, so before each stretch between special tokens. In transformers,
    # Llama's tokenizer does so only at the very start, unless it is marked `legacy`.
    spaced = rules.add_dummy_prefix and settings.get("add_prefix_space") is not False
    only_first = "Llama" in str(settings.get("tokenizer_class")) and not settings.get("legacy")
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if spaced and only_first:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    elif spaced:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = spaces_decoder(spaced)

    for text, piece in zip(texts, proto.pieces, strict=True):
        if piece.type in (kinds.CONTROL, kinds.UNKNOWN):
            tokenizer.add_special_tokens([AddedToken(text, normalized=False)])
    whole = [text for text, piece in zip(texts, proto.pieces, strict=True) if piece.type == kinds.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(text, normalized=SPACE in text) for text in whole])
    return tokenizer


def spaces_decoder(spaced: bool) -> decoders.Sequence:
    """`spaced` says that encoding put a space before the text."""
    stages = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*stages, *[decoders.Strip(" ", 1, 0)] * spaced])


def _parse(path: Path) -> Any:
    """Only the message is read: SentencePiece's own loader refuses InternLM2's file, which has a null piece."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    except DecodeError:
        proto = None
    if proto is None or not proto.pieces or not proto.HasField("trainer_spec"):
        raise LlmcError(f"{path} is damaged, or neither a SentencePiece nor a tiktoken file. Download it again.")
    if not all(isinstance(piece.piece, str) for piece in proto.pieces):  # protobuf gives bytes for those
        raise LlmcError(f"{path} is damaged: a piece is not UTF-8. Download it again.")
    return proto


def merges_of(pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every way to cut a piece in two is a merge."""
    known = set(pieces)
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]
