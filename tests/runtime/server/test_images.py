"""Images through the server, `llmc.LLM` and `llmc chat`, with a tiny InternVL."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from PIL import Image

import llmc
from llmc.runtime.messages.request import RequestError
from tests import vision_models
from tests.runtime.server import harness
from tests.runtime.server.harness import ROOT, Server
from tests.runtime.server.scripted_server import ScriptedServer
from tests.vision_models import picture, saved, user

QUESTION = "What is this?"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def arguments(build, shards):
    built = vision_models.built(build, shards=shards)
    return [built.folder, "--model-lib", built.library]


@pytest.fixture(scope="module")
def vision_server(build):
    with Server(
        arguments(build, 2), "--overrides", "max_num_sequence=8;max_total_seq_length=1024", overlap_scheduling=True
    ) as server:
        yield server


def chat(server, *messages, **fields):
    stream = fields.pop("stream", False)
    return server.client.chat.completions.create(
        model="m", messages=messages, stream=stream, extra_body=GREEDY | fields
    )


def answer_text(server, *messages, **fields):
    return chat(server, *messages, **fields).choices[0].message.content


def tokens_of(server, *messages):
    return server.request("/tokenize", {"messages": messages}).json()["tokens"]


def test_images_over_several_turns_give_the_references_tokens(build, vision_server):
    images = [picture(0), picture(1, (60, 60)), picture(2, (100, 200))]
    messages = [user(images[0], QUESTION), {"role": "assistant", "content": "A fox."}, user(*images[1:], "And these?")]
    tokens, reference = tokens_of(vision_server, *messages), vision_models.reference(build, "internvl-6b")
    reply = chat(vision_server, *messages, n=2)
    assert reply.usage.prompt_tokens == len(tokens)
    for _ in range(GREEDY["max_tokens"]):
        logits = vision_models.reference_logits(reference, tokens, images)[-1, : vision_models.IMAGE_TOKEN + 3]
        tokens.append(int(logits.argmax()))
    plain = [token for token in tokens[reply.usage.prompt_tokens :] if 2 < token < vision_models.IMAGE_TOKEN]
    expected = vision_server.request("/detokenize", {"tokens": plain}).json()["prompt"]
    assert [choice.message.content for choice in reply.choices] == [expected] * 2


def test_the_prefix_cache_tells_images_apart_and_a_hit_skips_the_encoder(vision_server):
    first, second = picture(10), picture(11)
    answer, other = chat(vision_server, user(first, QUESTION)), chat(vision_server, user(second, QUESTION))
    assert answer.choices[0].message.content != other.choices[0].message.content
    assert other.usage.prompt_tokens_details.cached_tokens == 0

    encoded = vision_server.metrics()["encoded_tiles_total"]
    again = chat(vision_server, user(saved(first, "WEBP", lossless=True), QUESTION))  # other bytes, the same pixels
    assert again.choices[0].message.content == answer.choices[0].message.content
    assert again.usage.prompt_tokens - again.usage.prompt_tokens_details.cached_tokens <= 16
    chat(vision_server, user(first, "Who?"))
    assert vision_server.metrics()["encoded_tiles_total"] == encoded >= 14


def test_preemption_keeps_the_images(vision_server):
    messages, fields = [user(picture(20 + n, (90, 90)), QUESTION) for n in range(8)], {"max_tokens": 150}
    alone = [answer_text(vision_server, message, **fields) for message in messages]
    before, fields["seed"] = vision_server.metrics()["preemptions_total"], vision_server.rig(delay=0.002)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda message: answer_text(vision_server, message, **fields), messages)) == alone
    assert vision_server.metrics()["preemptions_total"] > before


def test_a_request_keeps_its_images_across_a_crash(vision_server):
    message = user(picture(30), QUESTION)
    expected, restarts = answer_text(vision_server, message), vision_server.metrics()["restarts_total"]
    assert (
        answer_text(
            vision_server, message, seed=vision_server.rig(at="decode", rank=1, fault=signal.SIGKILL, once=True)
        )
        == expected
    )
    assert vision_server.metrics()["restarts_total"] == restarts + 1


def test_typed_image_tokens_stay_text(vision_server):
    tokens = tokens_of(vision_server, user("<IMG_CONTEXT> <img>", picture(0, (50, 50)), "<IMG_", "CONTEXT></img>"))
    assert [tokens.count(vision_models.IMAGE_TOKEN + offset) for offset in range(3)] == [
        vision_models.TILE_TOKENS,
        1,
        1,
    ]


def test_images_go_with_tools_and_grammars(vision_server):
    tool = {"type": "function", "function": {"name": "look"}}
    fields = {"tools": [tool], "tool_choice": tool, "ignore_eos": False, "max_tokens": 200}
    assert (
        chat(vision_server, user(picture(0, (50, 50)), QUESTION), **fields)
        .choices[0]
        .message.tool_calls[0]
        .function.name
    )


def test_the_server_neither_fetches_nor_reads_what_a_client_names(vision_server, tmp_path):
    path = tmp_path / "a.png"
    picture(0).save(path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            for part in ({"type": "image_url", "image_url": {"url": name}}, {"type": "image", "image": name}):
                with pytest.raises(openai.BadRequestError, match="data:"):
                    chat(vision_server, user(part, QUESTION))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_bad_image_fails_its_own_request_only(vision_server):
    good, small = user(picture(40), QUESTION), picture(0, (8, 8))
    expected = answer_text(vision_server, good, max_tokens=40)
    stream = chat(vision_server, good, max_tokens=40, stream=True, seed=vision_server.rig(delay=0.01))
    for message, words in [
        (user(small, saved(picture(0))[:5000]), "image 2 is damaged"),
        (user(*[small] * 33), "33 images; the limit is 32"),
        (user(*[saved(picture(0))[:5000]] * 5), "at least 1260 tokens"),  # so they were not decoded
        (user(*[saved(Image.new("1", (8000, 8000)))] * 5), "320,000,000 pixels; the limit"),
        (user({"type": "image_url"}), "has no URL"),
        (user(small) | {"role": "system"}, "only a user's message"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            chat(vision_server, message)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


@pytest.mark.parametrize("engine", ["scripted", pytest.param("compiled", marks=pytest.mark.soak)])
def test_the_tiles_in_the_queue_are_bounded(build, monkeypatch, engine):
    """The limit is lowered to a byte, so that one request with an image fills it."""
    if engine == "compiled":
        program = f"import llmc.cli.serve as serve; serve.MAX_PIXEL_BYTES = 1\n{harness.RIGGED_LLMC}"
        monkeypatch.setattr(harness, "RIGGED_LLMC", program)
        server = Server(arguments(build, 1))
    else:
        server = ScriptedServer(vision_models.built(build, shards=2).folder, max_pixel_bytes=1)
    with server:
        message = user(picture(0, (50, 50)), QUESTION)
        with server.open(messages=[message], seed=server.rig(delay=0.02)):
            server.wait_until(sequences_running=1)
            with pytest.raises(openai.RateLimitError, match="images in the queue"):
                chat(server, message)
            assert chat(server, user(QUESTION)).usage.completion_tokens == GREEDY["max_tokens"]
        server.wait_until_idle()
        assert chat(server, message).usage.completion_tokens == GREEDY["max_tokens"]


def test_a_text_model_refuses_images_and_loads_no_pillow(server):
    with pytest.raises(openai.BadRequestError, match="takes only text"):
        chat(server, user(picture(0), QUESTION))
    for pid in (server.process.pid, *server.ranks):
        assert "_imaging" not in Path(f"/proc/{pid}/maps").read_text()


def test_serving_images_loads_no_torch(vision_server):
    answer_text(vision_server, user(picture(0, (50, 50)), QUESTION))
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in (vision_server.process.pid, *vision_server.ranks)]
    assert ["_imaging" in text for text in maps] == [True, False, False]
    assert not any("libtorch" in text for text in maps)


def test_python_takes_paths_and_pil_images(build, vision_server, tmp_path):
    built, image, path = vision_models.built(build), picture(50), tmp_path / "a.png"
    image.save(path)
    parts = [{"type": "image", "image": source} for source in (image, path, str(path))]
    parts += [{"type": "image_url", "image_url": {"url": str(path)}}, image]
    with llmc.LLM(built.folder, model_lib=built.library, speculative_mode="ngram") as llm:
        outputs = llm.chat([[user(part, QUESTION)] for part in parts], **GREEDY)
        assert {output.text for output in outputs} == {answer_text(vision_server, user(image, QUESTION))}
        with pytest.raises(RequestError, match=r"b\.png: No such file"):
            llm.chat([user({"type": "image", "image": tmp_path / "b.png"})])


def test_chat_takes_an_image_by_command(build, vision_server, tmp_path):
    picture(51).save(tmp_path / "a b.png")
    command = [sys.executable, "-m", "llmc", "chat", *arguments(build, 1), "--set", "temperature=0;max_tokens=12"]
    typed = f"/image '{tmp_path}/a b.png'\n{QUESTION}\n/image {tmp_path}/gone.png\n"
    done = subprocess.run(command, input=typed.encode(), capture_output=True, cwd=ROOT)
    expected = answer_text(vision_server, user(picture(51), QUESTION), ignore_eos=False)
    assert list(filter(str.isprintable, done.stdout.decode())) == list(filter(str.isprintable, expected))
    assert done.returncode and b"gone.png: No such file" in done.stderr


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_images_and_text_from_a_crowd_on_two_shards(build):
    requests, clients = 500, 16

    def messages(number):
        """A third are text. Images recur, so that some requests hit the cache and some do not."""
        seeds = [(number * 7 + index) % 150 for index in range(number % 3)]
        return [user(*(picture(seed, (60 + 3 * seed, 200)) for seed in seeds), f"What is number {number}?")]

    overrides = f"max_num_sequence={clients};max_total_seq_length=2048"
    with Server(arguments(build, 2), "--overrides", overrides, "--step-timeout", "60", rigged=False) as server:
        began, stayers = time.monotonic(), [number for number in range(requests) if number % 10]
        alone = {number: answer_text(server, *messages(number), max_tokens=80) for number in stayers}
        before = server.metrics()

        def client(number):  # one that stalls runs into the harness's time limit
            if number % 10:
                stream = chat(server, *messages(number), max_tokens=80, stream=True)
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == alone[number]
                return
            with server.open(messages=messages(number), stream=True) as connection:
                while number % 20 and b"data:" not in connection.recv(4096):  # half leave in mid-stream, half before
                    pass
                time.sleep(0.05)

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(client, range(requests)))
        server.wait_until_idle()
        grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
        done, cancelled = grown["requests_total:ok"], grown["requests_total:cancelled"]
        print(
            f"\n{time.monotonic() - began:.0f} s; in the crowd, {done:.0f} answered, {cancelled:.0f} cancelled, "
            f"{grown['encoded_tiles_total']:.0f} tiles encoded, {grown['preemptions_total']:.0f} preemptions"
        )
        # A client that is slow to leave may have had its whole answer.
        assert done + cancelled == requests and 0.05 * requests <= cancelled <= 0.1 * requests
        assert grown["preemptions_total"] > 0 and server.metrics()["restarts_total"] == 0
