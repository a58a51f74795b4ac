"""Embeddings of texts of mixed length: llmc over HTTP, against sentence-transformers and ONNX Runtime in process.

    python -m benchmarks.embeddings --onnx Xenova/all-MiniLM-L6-v2
    python -m benchmarks.embeddings --device cuda --random-weights --texts 8192

The peers get all texts at once, so they can sort them by length and pad little. llmc gets them unsorted, in requests.
"""

import base64
import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers.implementations import BertWordPieceTokenizer

from benchmarks.served import Served, served

PROSE = (Path(__file__).parents[1] / "LICENSE").read_text()
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
CORES = len(os.sched_getaffinity(0))
Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int) -> list[str]:
    """From 3 to 170 words, half of them below 30."""
    random, words = np.random.default_rng(0), PROSE.split()
    lengths = random.lognormal(np.log(30), 0.8, count).clip(3, 170).astype(int)
    starts = random.integers(len(words) - 170, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def save_random_model(folder: str) -> None:
    """all-MiniLM-L6-v2's shape, for a host that cannot download it."""
    transformers.BertModel(transformers.BertConfig(**MINILM)).save_pretrained(folder)
    pieces = BertWordPieceTokenizer()
    pieces.train_from_iterator([PROSE], min_frequency=1, show_progress=False)
    transformers.BertTokenizer(vocab=pieces.get_vocab()).save_pretrained(folder)


def over_http(server: Served, request_texts: int, clients: int) -> Embed:
    def one(texts: list[str]) -> list[np.ndarray]:
        data = server.post("/v1/embeddings", input=texts, encoding_format="base64", truncate=True)["data"]
        return [np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in data]

    def embed(texts: list[str]) -> np.ndarray:
        with ThreadPoolExecutor(clients) as threads:
            requests = (texts[start : start + request_texts] for start in range(0, len(texts), request_texts))
            return np.concatenate(list(threads.map(one, requests)))

    return embed


def in_process(model: SentenceTransformer, batch: int) -> Embed:
    return lambda texts: np.asarray(model.encode(texts, batch_size=batch))


def with_onnx(repository: str, file: str, tokenizer: Any, batch: int = 32) -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(hf_hub_download(repository, file), options)

    def embed(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), batch):
            some = [texts[index] for index in order[start : start + batch]]
            inputs = dict(tokenizer(some, padding=True, truncation=True, return_tensors="np"))
            sums.append(np.einsum("btd,bt->bd", session.run(None, inputs)[0], inputs["attention_mask"].astype("f4")))
        return np.concatenate(sums)[np.argsort(order)]

    return embed


def cpu_seconds() -> float:
    """Of this process and the servers."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.astype(np.float64), second.astype(np.float64)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@click.command(context_settings={"show_default": True})
@click.argument("model", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--quantization", "schemes", multiple=True, default=["q0f16"])
@click.option("--overrides", default="")
@click.option("--random-weights", is_flag=True, help="Make a model of the default's shape instead.")
@click.option("--onnx", metavar="REPOSITORY", help="The same model for ONNX Runtime, with mean pooling.")
@click.option("--texts", "count", default=512)
@click.option("--request-texts", default=64)
@click.option("--clients", default=4)
@click.option("--cpu-time", is_flag=True, help="Count CPU seconds, for a busy host. Use it with one core.")
@click.option("--turns", default=3)
def main(model: str, device: str, schemes: list[str], overrides: str, count: int, turns: int, **options: Any) -> None:
    torch.set_num_threads(CORES)
    texts, clock = mixed_texts(count), cpu_seconds if options["cpu_time"] else time.perf_counter
    with contextlib.ExitStack() as stack:
        if options["random_weights"]:
            save_random_model(model := stack.enter_context(tempfile.TemporaryDirectory()))
        reference = SentenceTransformer(model, device=device)
        engines = {"sentence-transformers": in_process(reference, 32)}
        if device == "cuda":
            engines["sentence-transformers, float16, 256"] = in_process(SentenceTransformer(model).half(), 256)
        for file in ("model", "model_quantized") if options["onnx"] else ():
            engines[f"ONNX Runtime, {file}"] = with_onnx(options["onnx"], f"onnx/{file}.onnx", reference.tokenizer)
        for scheme in schemes:
            server = served(model, "--device", device, "--quantization", scheme, "--overrides", overrides)
            engines[f"llmc, {scheme}"] = over_http(
                stack.enter_context(server), options["request_texts"], options["clients"]
            )

        rates: dict[str, list[float]] = {name: [] for name in engines}
        vectors = {}
        for embed in engines.values():
            embed(texts[:64])
        for _ in range(turns):
            for name, embed in engines.items():
                began = clock()
                vectors[name] = embed(texts)
                rates[name].append(count / (clock() - began))
    tokens = sum(map(len, reference.tokenizer(texts)["input_ids"]))
    click.echo(json.dumps({"texts": count, "tokens": tokens, "cores": CORES}))
    for name, own in rates.items():
        ratio = statistics.median(np.divide(own, rates["sentence-transformers"]))
        least = cosines(vectors[name], vectors["sentence-transformers"]).min()
        figures = {"texts_per_second": round(statistics.median(own), 1), "ratio": round(ratio, 2)}
        click.echo(json.dumps({"engine": name} | figures | {"least_cosine": round(least, 5)}))


if __name__ == "__main__":
    main()
