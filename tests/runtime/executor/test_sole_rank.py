"""The way that a GPU's only rank is called, tried with a CPU library."""

import pytest

from llmc.errors import LlmcError
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor import executor as executor_module
from llmc.runtime.executor.host import WorkerError
from llmc.runtime.executor.sole_rank import SoleRank
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.worker.worker import Worker
from tests import parity, tiny

PROMPT = list(range(5, 30))


@pytest.fixture
def built(build, monkeypatch):
    monkeypatch.setattr(executor_module, "Ranks", SoleRank)
    return build()


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_it_decodes_as_transformers_does(built, overlap_scheduling):
    with built.executor() as executor:
        executor.overlap_scheduling = overlap_scheduling
        output = Engine(executor).generate([EngineRequest(0, PROMPT, 20)])
    assert output[0] == parity.greedy(tiny.reference(built.checkpoint), PROMPT, 20)
    with pytest.raises(WorkerError, match="shut down"):
        executor.bandwidth()


@pytest.mark.parametrize(
    ("fault", "said"),
    [(ArithmeticError("odd"), "^rank 0 failed: ArithmeticError: odd$"), (LlmcError("a bad file"), "^a bad file$")],
)
def test_a_fault_names_its_cause_then_and_at_every_later_call(built, monkeypatch, fault, said):
    def start(*_):
        raise fault

    with built.executor() as executor:
        monkeypatch.setattr(Worker, "start", start)
        with pytest.raises(LlmcError, match=said):
            Engine(executor).generate([EngineRequest(0, PROMPT, 20)])
        with pytest.raises(LlmcError, match=said):
            executor.bandwidth()
