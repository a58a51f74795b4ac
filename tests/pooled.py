"""Tiny random models that embed or rerank, saved and run by sentence-transformers."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors

from tests import tiny

ENCODERS = {"bert": "max", "roberta": "mean", "xlm-roberta": "cls", "camembert": "mean"}  # and a pooling for each
WORDS = tiny.TEXT.split()
TEXTS = [" ".join(WORDS[start : start + count]) for start, count in enumerate([1, 3, 40, 9, 2, 70, 16, 25, 5])]
JUDGING = (
    "{% for message in messages %}{% if message.role in ('system', 'query', 'document') %}"
    "<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>{% endif %}{% endfor %}Relevant?"
)


def save_base(folder, model_type, kind=transformers.AutoModel, template=None, **config):
    """A model with a tokenizer that marks texts and pairs as BERT's does."""
    fields = tiny.SHAPE | {"max_position_embeddings": 258, "pad_token_id": 0, "head_dim": 32} | config
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = parameter.data.normal_(generator=generator)
        values *= 0.1 if values.ndim == 1 else (2 if "query" in name else 1) / values.shape[-1] ** 0.5
        values += values.ndim == 1 and name.endswith("weight")
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    tokenizer, second = Tokenizer.from_file(str(folder / "tokenizer.json")), int(model_type == "bert")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>",
        f"<|im_start|> $A <|im_end|> $B:{second} <|im_end|>:{second}",
        [("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", *["token_type_ids"] * second, "attention_mask"]
    settings = {"pad_token": "<|endoftext|>", "model_max_length": 256, "model_input_names": names}
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template or ..., **settings)
    return folder


def save_embedder(folder, model_type, mode, dense=False, normalized=True, include_prompt=True, **settings):
    torch.manual_seed(0)
    modules = [Transformer(str(save_base(folder / "base", model_type))), Pooling(128, mode, include_prompt)]
    modules += [Dense(128, 72), Dense(72, 40, bias=False, activation_function=torch.nn.Identity())] * dense
    model = SentenceTransformer(modules=modules + [Normalize()] * normalized, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def save_classifier(folder, model_type, template=None, input_names=None):
    """As transformers saves it."""
    kind = transformers.AutoModelForSequenceClassification
    types = {"type_vocab_size": 1} if "roberta" in model_type else {}
    save_base(folder, model_type, kind, template, num_labels=1, **types)
    if input_names:
        tiny.edit_json(folder / "tokenizer_config.json", model_input_names=input_names)
    return CrossEncoder(str(folder), device="cpu")


def save_judge(folder, model_type):
    """A decoder that is asked whether a document is relevant, as Qwen3's rerankers are."""
    from sentence_transformers.cross_encoder.modules import LogitScore

    base = save_base(folder / "base", model_type, transformers.AutoModelForCausalLM, JUDGING)
    modules = [Transformer(str(base), transformer_task="text-generation"), LogitScore(17, 300)]
    model = CrossEncoder(modules=modules, device="cpu", prompts={"judge": "Be fair."}, default_prompt_name="judge")
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")
