"""What the ranks compare before they work together: their files, and the devices that they run on."""

import hashlib
from pathlib import Path

from llmc import __version__
from llmc.runtime.deploy.deployment import Deployment
from llmc.targets import cuda_gpus


def library_digest(deployment: Deployment) -> str:
    """Of the libraries and settings that must be the same on every host."""
    libraries = [part.metadata.model_dump_json() for part in (deployment, deployment.heads) if part]
    settings = deployment.random_weights, deployment.hosts, deployment.engine_config.draft_tokens > 0
    return hashlib.sha256(repr((__version__, libraries, settings)).encode()).hexdigest()


def weights_digest(deployment: Deployment) -> str:
    """Tells two fine-tunes of one shape apart. With one host, all ranks read the same files, and nothing is hashed."""
    if deployment.hosts == 1 or deployment.random_weights:
        return ""
    return " ".join(part.stored_weights().digest() for part in (deployment, deployment.heads) if part)


def device_name(gpu: int | None) -> str:
    """Equal for the ranks that share a GPU or, with None, a host's processor."""
    if gpu is None:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return cuda_gpus()[gpu].uuid
