"""What users have stored keeps opening, and what comes from a later llmc is refused with the remedy.

Each format_N folder holds what the release of that format wrote; make_fixture.py describes the files.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from llmc import LLM, Delta, Output
from llmc.config import CONFIG_FILE, CONFIG_VERSION
from llmc.metadata import INTERFACE_VERSION
from llmc.weights import WEIGHTS_FILE
from tests.commands import refused
from tests.runtime.server.harness import Server

HERE = Path(__file__).parent
FORMATS = sorted(path.name for path in HERE.glob("format_*"))
MODELS = sorted(str(path.parent.relative_to(HERE)) for path in HERE.glob(f"format_*/*/{CONFIG_FILE}"))
GPTQ = HERE / "format_1/gptq"


def stored_answer(folder):
    """The fixture's conversation, and the fields of its answer.json."""
    answer = json.loads((folder / "answer.json").read_text())
    content = answer["question"]
    if answer["picture"]:
        content = [{"type": "image", "image": folder.parent / answer["picture"]}, {"type": "text", "text": content}]
    return [{"role": "user", "content": content}], answer


def logprob_errors(logprobs, logits):
    """Each position's error over its 20 likeliest tokens, relative to the size of transformers' logits."""
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    rows = zip(logprobs, expected, strict=True)
    errors = np.array([[logprob - row[token] for token, logprob in entry.top] for entry, row in rows])
    assert errors.shape == (len(logits), 20)
    return np.sqrt((errors**2).mean(1) / (logits**2).mean(1))


def test_every_earlier_format_has_its_fixtures():
    """The newest format may be unreleased, and then it has none yet."""
    assert {f"format_{version}" for version in range(1, max(CONFIG_VERSION, 2))} <= set(FORMATS)
    assert sum(model.startswith("format_1/") for model in MODELS) == 14


@pytest.mark.parametrize("model", MODELS)
def test_a_stored_model_gives_its_stored_tokens_and_the_logprobs_of_transformers(build, model):
    folder = HERE / model
    messages, answer = stored_answer(folder)
    with LLM(folder, model_lib=build.library(folder)) as llm:
        (output,) = llm.chat(
            messages, temperature=0, max_tokens=len(answer["token_ids"]), logprobs=True, top_logprobs=20
        )
    assert output.token_ids == answer["token_ids"]
    assert (output.prompt_tokens, output.text) == (answer["prompt_tokens"], answer["text"])
    assert logprob_errors(output.logprobs, np.load(folder / "answer-logits.npy")).max() < answer["tolerance"]


def test_a_stored_model_scores_a_prompt_as_transformers_did(build):
    logits = np.load(GPTQ / "logits.npy")  # after each of the tokens 100 to 123
    with LLM(GPTQ, model_lib=build.library(GPTQ)) as llm:
        (output,) = llm.generate(list(range(100, 124)), max_tokens=1, echo=True, logprobs=20)
    errors = logprob_errors(output.logprobs[1:], logits)
    assert errors.max() < 0.1 and errors.mean() < 0.04  # the CPU rounds inputs to 8 bits; a wrong order gives over 1


@pytest.mark.parametrize("version", FORMATS)
def test_stored_medusa_heads_draft_the_answer_that_they_were_fitted_to(build, version):
    model, heads = HERE / version / "two_shards", HERE / version / "medusa"
    flags = "--speculative-mode", "medusa", "--overrides", "spec_draft_length=2"
    flags += "--additional-models", f"{heads},{build.library(heads, tensor_parallel_shards=2)}"
    _, answer = stored_answer(model)
    with Server([model, "--model-lib", build.library(model)], *flags, rigged=False) as server:
        reply = server.chat(answer["question"], max_tokens=len(answer["token_ids"]))
        server.wait_until_idle()
        accepted = server.metrics()["accepted_tokens_total"]
    assert reply.choices[0].message.content == answer["text"]
    assert accepted >= 4  # of 8 tokens, one comes with the prompt, and then each of two steps accepts both drafts


def test_pickled_results_load():
    """A slot that the pickle lacks must get its default, or comparing and printing would fail."""
    output, delta = pickle.loads((HERE / "format_1/results.pickle").read_bytes())
    logprobs = [(40, -0.5, ((40, -0.5), (41, -1.5)), 0)]
    assert output == Output(1, 20, 16, "Hi", [40, 2], logprobs, output.tool_calls, "tool_calls")
    assert delta == Delta(1, "Hi", (40,), logprobs, (), "stop")
    (entry,), (call,) = output.logprobs, output.tool_calls
    assert (entry.token, entry.logprob, entry.top, entry.offset) == logprobs[0]
    assert (call.id, call.name, call.arguments) == ("call_1", "weather", '{"city": "Paris"}')
    assert pickle.loads(pickle.dumps(output)) == output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_work_as_other_editors_save_them(build, tmp_path, encoding):
    folder, outputs = shutil.copytree(GPTQ, tmp_path / "模型 a"), []
    for _ in range(2):
        with LLM(folder, model_lib=build.library(folder)) as llm:
            options = {"max_tokens": 4, "temperature": 0, "response_format": {"type": "json_object"}}
            outputs += llm.chat([{"role": "user", "content": "Hello"}], **options)
        for name in (CONFIG_FILE, "tokenizer.json", "chat_template.jinja"):
            (folder / name).write_text((GPTQ / name).read_text("utf-8"), encoding, newline="\r\n")
    assert outputs[0] == outputs[1]


def swap(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def test_what_a_later_llmc_wrote_is_refused(build, tmp_path):
    folder = shutil.copytree(GPTQ, tmp_path / "model")
    library = Path(shutil.copy(build.library(folder), tmp_path))
    line = f"chat {folder} --model-lib {library} --prompt Hello"
    swap(library, b'"tvm_version":"0.27', b'"tvm_version":"0.99')
    refused(line, 'TVM "0.99" vs "0.27"', "llmc compile")

    swap(library, b'"interface_version":%d' % INTERFACE_VERSION, b'"interface_version":9')
    refused(line, "interface 9", "llmc compile")

    weights = folder / WEIGHTS_FILE
    header = weights.read_bytes()[:400]
    start = header.index(b'"llmc_format_version"')
    field = header[start : header.index(b'"1"', start) + 3]
    swap(weights, field, field.replace(b"1", b"9"))
    refused(f"chat {folder} --prompt Hello", "format 9", "Upgrade llmc")

    config = json.loads((folder / CONFIG_FILE).read_text()) | {"format_version": 9, "something_new": True}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    refused(f"compile {folder} -o {library}", "format 9", "Upgrade llmc")
