"""Each `--speculative-mode`'s proposer, and the speculator that uses it."""

import time
from collections.abc import Callable

from llmc.runtime.engine.speculation.medusa import Medusa
from llmc.runtime.engine.speculation.ngram import Ngram
from llmc.runtime.engine.speculation.proposer import Proposer
from llmc.runtime.engine.speculation.small_draft import SmallDraft
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.executor.executor import Executor


def make_proposer(executor: Executor) -> Proposer | None:
    deployment, vocabulary = executor.deployment, executor.deployment.config.tokenizer_size
    if deployment.heads:
        return Medusa(executor, deployment.heads.metadata.heads)
    if executor.draft:
        return SmallDraft(executor.draft, vocabulary)
    return Ngram(vocabulary) if deployment.engine_config.speculative_mode == "ngram" else None


def make_speculator(executor: Executor, clock: Callable[[], float] = time.perf_counter) -> Speculator | None:
    """For one engine on `executor`. None if the deployment does not speculate."""
    if not (proposer := make_proposer(executor)):
        return None
    length, device = executor.deployment.engine_config.spec_draft_length, executor.deployment.metadata.target.device
    return Speculator(
        proposer, executor.limits, draft_length=length, device=device, graphs=executor.graphs, clock=clock
    )
