"""`llmc run_batch`"""

import contextlib
import logging
from pathlib import Path
from typing import Any

import click

from llmc.cli.chat_options import TEMPLATE_KWARGS, TOOL_CALL_PARSER, chat_options
from llmc.cli.options import DATA_PARALLEL_SIZE, DEVICE_MEMORY, LORA_MODULES, PREFIX_CACHE_MODE, library_options
from llmc.cli.vllm.command import VllmCommand

CPU_SEQUENCES = 32  # a larger batch is hardly faster there


@click.command("run_batch", cls=VllmCommand, short_help="Answer a file of requests in OpenAI's batch format.")
@library_options
@click.option("-i", "--input-file", required=True, type=click.Path(path_type=Path), help="A request on each line.")
@click.option("-o", "--output-file", required=True, type=click.Path(path_type=Path), help="Gets a row for each line.")
@click.option(
    "--mode",
    type=click.Choice(["local", "interactive", "server"]),
    help=f"As for serve.  [default: server; on the CPU, {CPU_SEQUENCES} sequences that share one context's cache]",
)
@DEVICE_MEMORY
@DATA_PARALLEL_SIZE
@TOOL_CALL_PARSER
@chat_options
@TEMPLATE_KWARGS
@LORA_MODULES
@PREFIX_CACHE_MODE
def command(
    input_file: Path,
    output_file: Path,
    mode: str | None,
    prefix_cache_mode: str,
    tool_call_parser: str,
    reasoning_parser: str | None,
    chat_template: str | None,
    default_chat_template_kwargs: dict[str, Any],
    **model: Any,
) -> None:
    """Answer each line of a file with MODEL. A bad line gets a row with its error. After an interruption, the same
    command goes on where it stopped.

    \b
    Example:
      llmc run_batch HuggingFaceTB/SmolLM2-135M-Instruct -i requests.jsonl -o results.jsonl
    """
    import asyncio

    from llmc.runtime.client.client import EngineClient, EngineSettings
    from llmc.runtime.client.engine_process import EngineProcess
    from llmc.runtime.deploy.deployment import prepare
    from llmc.runtime.frontend.chat_settings import ChatSettings
    from llmc.runtime.server.batch.job import Job
    from llmc.runtime.server.batch.runner import run_job

    logging.basicConfig(format="%(message)s")
    chat = ChatSettings(tool_call_parser, reasoning_parser, chat_template, default_chat_template_kwargs)
    local = Path(model["model"]).expanduser()
    with contextlib.closing(
        Job(input_file, output_file, str(local.resolve()) if local.exists() else str(local))
    ) as job:
        if job.done:
            click.echo(f"{output_file} has {job.done:,} of the {job.total:,} results already.", err=True)
        if job.done < job.total:
            deployment = prepare(mode=mode or "server", **model)
            if not (mode or deployment.gpus):  # a cache in host memory would grow with the file, until it is full
                config = deployment.engine_config
                sizes = {"mode": "interactive", "max_num_sequence": config.max_num_sequence or CPU_SEQUENCES}
                deployment = deployment.model_copy(update={"engine_config": config.model_copy(update=sizes)})
            engines = [EngineProcess() for _ in range(deployment.replicas)]
            client = EngineClient(engines, deployment, EngineSettings(prefix_cache_mode == "radix", chat=chat))
            asyncio.run(run_job(job, client, deployment.replicas, lambda plan: click.echo(plan, err=True)))
    click.echo(f"Wrote {output_file}: {job.done - job.errors:,} answers and {job.errors:,} errors")
