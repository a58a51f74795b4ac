"""Each named template writes its family's published chat format."""

import pytest

from llmc.compiler.gen_config.config import gen_config
from llmc.conv_templates import render
from llmc.conv_templates.named import ALIASES, STOPS, choose_template
from llmc.errors import LlmcError
from tests import tiny

CHAT = [
    {"role": role, "content": text}
    for role, text in (("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V"))
]
CHATML = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
CHATML += "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n"
LLAMA3 = "<|start_header_id|>{}<|end_header_id|>\n\n"
PROMPTS = {
    "LM": "SUAV",
    "chatglm2": "[gMASK]<sop>S\n\n[Round 1]\n\n问：U\n\n答：A\n\n[Round 2]\n\n问：V\n\n答：",  # noqa: RUF001
    "chatglm3": "[gMASK]<sop><|system|>\n S<|user|>\n U<|assistant|>\n A<|user|>\n V<|assistant|>",
    "chatml": CHATML,
    "deepseek-r1": "<s>S<｜User｜>U<｜Assistant｜>A</s><｜User｜>V<｜Assistant｜>",  # noqa: RUF001
    "gemma": "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "glm-4": "[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>\nA<|user|>\nV<|assistant|>",
    "internlm2": "<s>" + CHATML,
    "llama-2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]",
    "llama-3": f"<s>{LLAMA3}S<|eot_id|>{LLAMA3}U<|eot_id|>{LLAMA3}A<|eot_id|>{LLAMA3}V<|eot_id|>{LLAMA3}".format(
        "system", "user", "assistant", "user", "assistant"
    ),
    "mistral": "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]",
    "phi-3": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nV<|end|>\n<|assistant|>\n",
    "phi-4": CHATML.replace("<|im_end|>\n", "<|im_end|>").replace("\n", "<|im_sep|>"),
    "qwen2": CHATML,
    "qwen3": CHATML,
    "tinyllama": "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
    "vicuna": "<s>S USER: U ASSISTANT: A</s>USER: V ASSISTANT:",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.mark.parametrize("name", [*STOPS, *ALIASES])
def test_prompt(name):
    assert (
        render(choose_template(name).text, CHAT, bos_token="<s>", eos_token="</s>") == PROMPTS[ALIASES.get(name, name)]
    )


@pytest.mark.parametrize("name", STOPS)
def test_each_stop_becomes_a_token_or_a_string(source, tmp_path, name):
    config = gen_config(str(source), tmp_path, "q0f32", conv_template=name)
    assert {*STOPS[name], "<|im_end|>"} == {
        *config.stop_strings,
        *(tiny.SPECIAL_TOKENS[n] for n in config.stop_token_ids),
    }


def test_a_jinja_file_saved_on_windows_replaces_the_checkpoints_own(source, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text(
        "{% for m in messages %}\n{{ m.content }}<|endoftext|>\n{% endfor %}\n", "utf-8-sig", newline="\r\n"
    )
    config = gen_config(str(source), tmp_path / "out", "q0f32", conv_template=str(file))
    assert render((tmp_path / "out/chat_template.jinja").read_text(), CHAT[:1]) == "S<|endoftext|>\n"
    assert config.stop_token_ids == (0, 2)  # what follows an answer ends one


def test_a_json_file_gives_the_template_in_it(source, tmp_path):
    gen_config(str(source), tmp_path, "q0f32", conv_template=str(source / "tokenizer_config.json"))
    assert (tmp_path / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
    with pytest.raises(LlmcError, match="has no chat_template"):
        gen_config(str(source), tmp_path, "q0f32", conv_template=str(source / "config.json"))
