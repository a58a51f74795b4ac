"""A GGUF file's tokenizer, chat template and stop tokens."""

from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from llmc.compiler.checkpoint.byte_level import WORDS
from llmc.compiler.checkpoint.sentencepiece_model import SPACE, merges_of
from llmc.compiler.families.settings import Settings

# How text is cut into words before any merging, by tokenizer.ggml.pre. Each pattern cuts what the one before it left.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_QWEN2 = WORDS.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"


def _by_case(ending: str, digits: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_LLAMA3, _TEKKEN = ("llama-bpe", "llama3", "llama-v3", "falcon3"), ("tekken", "pixtral")
_WORDS: dict[str, tuple[str, ...]] = {
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (WORDS,)),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_QWEN2,)),
    "qwen35": (_QWEN35,),
    **dict.fromkeys(_TEKKEN, (_by_case("", ""),)),
    **dict.fromkeys(("gpt-4o", "llama4"), (_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"),)),
}
# A file names few of the tokens that end an answer, so the others are known by their texts.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"}
_ENDINGS |= {"<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
_MARKED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_KEY = "tokenizer.ggml."


def _listed(file: Settings, key: str, kind: type, length: int | None = None) -> list[Any]:
    values = file.values.get(_KEY + key)
    if (
        not isinstance(values, list)
        or length not in (None, len(values))
        or not isinstance(next(iter(values), None), kind)
    ):
        file.malformed(_KEY + key, f"a list of {length or 'several'} of type {kind.__name__}")
    return values


def _vocabulary(file: Settings) -> tuple[list[str], list[int]]:
    """Each token's text and type. Both are empty if the file has no tokenizer."""
    if file.values.get(_KEY + "model") in (None, "none", "no_vocab"):
        return [], []
    texts = _listed(file, "tokens", str)
    typed = _KEY + "token_type" in file
    return texts, _listed(file, "token_type", int, len(texts)) if typed else [TokenType.NORMAL] * len(texts)


def _named(file: Settings, name: str, texts: list[str]) -> int | None:
    usual = {"unknown": 0, "bos": 1, "eos": 2} if file.values.get(_KEY + "model") == "llama" else {}
    token = file.values.get(f"{_KEY}{name}_token_id", usual.get(name))
    return token if isinstance(token, int) and 0 <= token < len(texts) else None


def stop_tokens(file: Settings) -> list[int]:
    texts, kinds = _vocabulary(file)
    endings = _ENDINGS - {"<|end|>"} if "<|channel|>" in texts else _ENDINGS  # gpt-oss's turn has several messages
    known = [token for token, text in enumerate(texts) if text in endings and kinds[token] in _MARKED]
    return [token for name in ("eos", "eot", "eom") if (token := _named(file, name, texts)) is not None] + known


def read_settings(file: Settings) -> dict[str, Any]:
    """What tokenizer_config.json would hold."""
    texts, _ = _vocabulary(file)
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    settings = {key: texts[token] for name, key in names.items() if (token := _named(file, name, texts)) is not None}
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return settings | {"chat_template": [{"name": n, "template": file.values.get(key)} for n, key in templates.items()]}


def read_tokenizer(file: Settings) -> Tokenizer | None:
    texts, kinds = _vocabulary(file)
    if not texts:
        return None
    kind = file.choice(_KEY + "model", "gpt2", "llama", "gemma4")
    pre = file.choice(_KEY + "pre", *_WORDS) if kind == "gpt2" else ""
    tokenizer = _byte_level(file, texts, pre) if kind == "gpt2" else _with_spaces(file, texts, kinds, kind == "llama")
    # Phi-3's tokens take the spaces that follow them.
    strips = kind == "llama" and file.values.get("general.architecture") == "phi3"
    marked = [
        (text, kind != TokenType.USER_DEFINED) for text, kind in zip(texts, kinds, strict=True) if kind in _MARKED
    ]
    tokenizer.add_tokens(
        [
            AddedToken(
                text, special=special, normalized=False, rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            )
            for text, special in marked
            if text
        ]
    )
    bos = _named(file, "bos", texts)
    if file.flag(_KEY + "add_bos_token", kind != "gpt2" or pre in (*_LLAMA3, *_TEKKEN)) and bos is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["opening", "$A"], special_tokens=[{"id": "opening", "ids": [bos], "tokens": [texts[bos]]}]
        )
    return tokenizer


def _merging(file: Settings, texts: list[str], merges: list[tuple[str, str]] | None, **options: Any) -> Tokenizer:
    """Without `merges`, it has the file's."""
    ids = {text: token for token, text in enumerate(texts)}
    if merges is None:
        cuts = ((merge, merge.find(" ", 1)) for merge in _listed(file, "merges", str))
        merges = [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]
    usable = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    return Tokenizer(models.BPE(ids, usable, **options))


def _byte_level(file: Settings, texts: list[str], pre: str) -> Tokenizer:
    tokenizer = _merging(file, texts, None, ignore_merges=pre in (*_LLAMA3, *_TEKKEN))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _WORDS[pre]]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, spell]), decoders.ByteLevel()
    return tokenizer


def _with_spaces(file: Settings, texts: list[str], kinds: list[int], scored: bool) -> Tokenizer:
    """SentencePiece's kind, which writes a space as SPACE, and has a token for each byte."""
    merges = None
    if scored:
        scores = _listed(file, "scores", float, len(texts))
        normal = (token for token, kind in enumerate(kinds) if kind == TokenType.NORMAL)
        merges = merges_of([texts[token] for token in sorted(normal, key=lambda token: -scores[token])])
    unknown = _named(file, "unknown", texts)
    options = {} if unknown is None else {"unk_token": texts[unknown], "fuse_unk": True}
    tokenizer = _merging(file, texts, merges, byte_fallback=True, **options)
    spaced = file.flag(_KEY + "add_space_prefix", scored)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * spaced, normalizers.Replace(" ", SPACE)]
    )
    stages = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*stages, *[decoders.Strip(" ", 1, 0)] * spaced])
    return tokenizer
