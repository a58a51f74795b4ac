"""How the replicas of `--data-parallel-size` share out a host's GPUs, or its memory."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llmc.errors import LlmcError
from llmc.runtime.system.resources import available_host_memory
from llmc.targets import cuda_gpus

if TYPE_CHECKING:
    from llmc.runtime.deploy.deployment import Deployment

MAX_REPLICAS = 64


def check_replicas(replicas: int, hosts: int, gpus: Sequence[int]) -> None:
    if not (isinstance(replicas, int) and 1 <= replicas <= MAX_REPLICAS):
        raise LlmcError(f"data_parallel_size must be a whole number from 1 to {MAX_REPLICAS}, not {replicas!r}.")
    if replicas > 1 and hosts > 1:
        raise LlmcError("replicas cannot span --hosts. Start a server for each group of hosts, behind a router.")
    if len(gpus) > 1 and len(gpus) % replicas:
        raise LlmcError(f"--device names {len(gpus)} GPUs, which {replicas} replicas cannot share equally.")


def shares_gpus(deployment: "Deployment") -> bool:
    """Whether any GPU has ranks of more than one replica."""
    own = [set(_gpus_of(deployment, number)) for number in range(deployment.replicas)]
    return sum(map(len, own)) > len(set(deployment.gpus))


def split(deployment: "Deployment") -> list["Deployment"]:
    """What each engine loads. Where replicas share a device, each rank plans for an equal part of it."""
    if deployment.replicas == 1:
        return [deployment]
    ranks_on, engine_config, parts = Counter(deployment.gpus), deployment.engine_config, []
    host_share = available_host_memory() // (deployment.replicas * deployment.local_ranks)
    for number in range(deployment.replicas):
        gpus = _gpus_of(deployment, number)
        shares = [cuda_gpus()[gpu].memory // ranks_on[gpu] for gpu in gpus] or [host_share]
        memory = min(filter(None, [*shares, engine_config.device_memory]), default=1)
        changes = {"gpus": gpus, "engine_config": engine_config.model_copy(update={"device_memory": memory})}
        if deployment.draft:
            changes["draft"] = deployment.draft.model_copy(update={"gpus": gpus[:1], "replicas": deployment.replicas})
        parts.append(deployment.model_copy(update=changes))
    return parts


def _gpus_of(deployment: "Deployment", replica: int) -> tuple[int, ...]:
    each = len(deployment.gpus) // deployment.replicas
    return deployment.gpus[replica * each : (replica + 1) * each]
