"""The servers that tests share: one of a tiny q0f32 model, and one of the scripted engine."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests import tiny
from tests.runtime.dialects import DIALECTS, model_with
from tests.runtime.server.harness import Server
from tests.runtime.server.scripted_server import ScriptedServer


@pytest.fixture(scope="session")
def tiny_model(build) -> Callable[..., list[str | Path]]:
    """Gives the arguments that name the model and its library, for a number of shards."""

    def arguments(shards: int = 1) -> list[str | Path]:
        built = build(shards=shards)
        return [built.folder, "--model-lib", built.library]

    return arguments


@pytest.fixture(scope="session")
def reference(build):
    return tiny.reference(build().checkpoint)


@pytest.fixture(scope="session")
def server(tiny_model) -> Iterator[Server]:
    overrides = "max_num_sequence=8;prefill_chunk_size=256;max_total_seq_length=32768"
    with Server(tiny_model(), "--overrides", overrides) as server:
        yield server


@pytest.fixture(scope="session")
def scripted(text_model) -> Iterator[ScriptedServer]:
    with ScriptedServer(text_model) as server:
        yield server


@pytest.fixture(scope="session")
def thinker(text_model, tmp_path_factory) -> Iterator[ScriptedServer]:
    """The scripted engine as a family that reasons in <think>, and writes calls as Hermes does."""
    hermes = DIALECTS["hermes"]
    folder = model_with(text_model, tmp_path_factory.mktemp("thinker") / "model", hermes.template, hermes.tokens)
    with ScriptedServer(folder) as server:
        yield server
