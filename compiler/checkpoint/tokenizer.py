"""Makes one `tokenizer.json` from whichever tokenizer files a checkpoint has."""

import json
from pathlib import Path
from typing import Any

import pydantic
from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from llmc.compiler.checkpoint import byte_level
from llmc.compiler.checkpoint.sentencepiece_model import SPACE, read_sentencepiece, spaces_decoder
from llmc.compiler.checkpoint.source import Source
from llmc.errors import LlmcError, explained
from llmc.files import parse, read_json, read_text

# ChatGLM's code appends these to the file's tokens. ChatGLM2 and 3 spell two of them `sop` and `eop`, which would be
# found inside words such as "people"; they get the brackets that GLM-4 gave them.
_CHATGLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_CHATGLM_TOKENS += ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_GLM4_TOKENS = ["<|endoftext|>", *_CHATGLM_TOKENS]
_GLM4_TOKENS += ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
_GLM_OPENING = ["[gMASK]", "<sop>"]
_LAST_ID = 1 << 22  # far past any vocabulary. Saving a tokenizer takes memory for every id below its last.


class _Added(pydantic.BaseModel):
    content: str = pydantic.Field(min_length=1)
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Listed(pydantic.BaseModel):
    added_tokens_decoder: dict[pydantic.NonNegativeInt, _Added]


def tokenizer_settings(source: Source) -> dict[str, Any]:
    """tokenizer_config.json. Before it listed the added tokens, special_tokens_map.json took precedence over it."""
    source.fetch("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    settings, special = source.json("tokenizer_config.json"), source.json("special_tokens_map.json")
    return special | settings if "added_tokens_decoder" in settings else settings | special


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like."""
    for section in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(more := settings.get(section), dict):
            settings = settings | more
    if _is_llama_class(settings):
        settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | settings
    texts = {key: _text(value) for key, value in settings.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def read_tokenizer(source: Source, settings: dict[str, Any], model_type: str) -> Tokenizer | None:
    listed, names, glm = _listed_tokens(source, settings), named_tokens(settings), model_type in ("chatglm", "glm")
    opening: list[str] = []  # what goes before a completion's prompt, where no tokenizer.json says
    if path := source.find("tokenizer.json"):
        tokenizer = _from_json(path)
    elif path := source.find("tokenizer.model"):
        if not byte_level.is_tiktoken(path):
            tokenizer = read_sentencepiece(path, {index: added.content for index, added in listed.items()}, settings)
            in_code, bos = _CHATGLM_TOKENS, names.get("bos_token", "<s>")
            opening = [bos] if settings.get("add_bos_token", True) and tokenizer.token_to_id(bos) is not None else []
        elif glm or listed:
            tokenizer, in_code = byte_level.read_tiktoken(path), _GLM4_TOKENS
            opening = [names["bos_token"]] if "bos_token" in names else []
        else:
            raise LlmcError(f"{path} is a tiktoken file, and nothing lists its special tokens. Add a tokenizer.json.")
        if glm:
            appended = enumerate(in_code, tokenizer.get_vocab_size())
            listed, opening = {index: _Added(content=text) for index, text in appended} | listed, _GLM_OPENING
    elif (path := source.find("vocab.json")) and (merges := source.find("merges.txt")):
        tokenizer = byte_level.read_merges(path, merges, qwen=model_type.startswith("qwen"))
        opening = [names["bos_token"]] if settings.get("add_bos_token") and "bos_token" in names else []
    else:
        return None

    if (last := max([*tokenizer.get_vocab().values(), *listed], default=0)) > _LAST_ID:
        raise LlmcError(f"the tokenizer files of {source.name} give a token the id {last}. Download them again.")
    if model_type == "llama" and _is_llama_class(settings):
        tokenizer = _spaced_as_llama_class(tokenizer, settings)
    for index, added in listed.items():
        if glm and added.content in ("sop", "eop"):
            listed[index] = _Added(content=f"<{added.content}>")
    tokenizer = _with_tokens(tokenizer, listed, own_file=path.name == "tokenizer.json")
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens")
    mark_special(tokenizer, [*names.values(), *map(_text, extra if isinstance(extra, list) else [])])
    mark_special(tokenizer, [*_CHATGLM_TOKENS] if glm else [])  # even if tokenizer_config.json lists them as plain
    if opening := [text for text in opening if tokenizer.token_to_id(text) is not None]:
        ids = [(text, tokenizer.token_to_id(text)) for text in opening]
        tokenizer.post_processor = processors.TemplateProcessing(single=[*opening, "$A"], special_tokens=ids)
    tokenizer.no_truncation()  # left on by some training scripts
    tokenizer.no_padding()
    return tokenizer


def _is_llama_class(settings: dict[str, Any]) -> bool:
    return settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")


def _spaced_as_llama_class(tokenizer: Tokenizer, settings: dict[str, Any]) -> Tokenizer:
    """transformers takes Llama 2's spacing from its settings, and not from its file.

    Older files put a space before each text in a normalizer. Special tokens that are marked `normalized` get that
    space too, and are then missed wherever no space comes before them.
    """
    if not getattr(tokenizer.model, "byte_fallback", False):  # Llama 3's kind, under the wrong name
        return tokenizer
    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    tokenizer.decoder = spaces_decoder(spaced)
    return Tokenizer.from_str(tokenizer.to_str())  # which normalizes the added tokens anew


def _text(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _from_json(path: Path) -> Tokenizer:
    def message(error: BaseException) -> str:
        model = read_json(path).get("model")
        kind = model.get("type") if isinstance(model, dict) else None
        known = kind in (None, "BPE", "Unigram", "WordPiece", "WordLevel")
        fault = f"is not a tokenizer that can be read ({error})" if known else f"has the unknown model type {kind!r}"
        return f"{path} {fault}. Use the tokenizer.json of the original checkpoint."

    text = read_text(path)
    with explained(message):
        return Tokenizer.from_str(text)


def _listed_tokens(source: Source, settings: dict[str, Any]) -> dict[int, _Added]:
    file, listed = "tokenizer_config.json", settings.get("added_tokens_decoder")
    if not listed:
        file = "added_tokens.json"
        listed = {str(index): {"content": text, "special": False} for text, index in source.json(file).items()}
    return parse(_Listed, {"added_tokens_decoder": listed}, source.folder / file).added_tokens_decoder


def _with_tokens(tokenizer: Tokenizer, listed: dict[int, _Added], own_file: bool) -> Tokenizer:
    """Add the tokens of the side files, each at its id. A checkpoint's `own_file` keeps the last word on its tokens."""
    present = {added.content for added in tokenizer.get_added_tokens_decoder().values()} if own_file else set()
    wanted = {index: added for index, added in sorted(listed.items()) if added.content not in present}
    new = {
        added.content: index
        for index, added in wanted.items()
        if tokenizer.id_to_token(index) is None and tokenizer.token_to_id(added.content) is None
    }
    if list(new.values()) != list(range(tokenizer.get_vocab_size(), tokenizer.get_vocab_size() + len(new))):
        # The library numbers added tokens one after another. To leave gaps, they must be in the model's vocabulary.
        fields = json.loads(tokenizer.to_str())
        if not isinstance(fields["model"]["vocab"], dict):
            raise LlmcError("the added tokens of tokenizer_config.json leave gaps in the ids. Add a tokenizer.json.")
        fields["model"]["vocab"] |= {added["content"]: added["id"] for added in fields["added_tokens"]} | new
        tokenizer = Tokenizer.from_str(json.dumps(fields))
    known = [
        added for added in wanted.values() if added.content in new or tokenizer.token_to_id(added.content) is not None
    ]
    tokenizer.add_tokens([AddedToken(**added.model_dump(), normalized=False) for added in known])
    return tokenizer


def mark_special(tokenizer: Tokenizer, texts: list[str | None]) -> None:
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for text in filter(None, texts):
        if tokenizer.token_to_id(text) is not None and not (text in added and added[text].special):
            old = added.get(text) or AddedToken(text)
            tokenizer.add_special_tokens([AddedToken(text, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False)])
