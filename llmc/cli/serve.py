"""`llmc serve`."""

import json
import logging
import math
from typing import Any

import click

from llmc.cli import mlc_flags
from llmc.cli.chat_options import TEMPLATE_KWARGS, TOOL_CALL_PARSER, chat_options
from llmc.cli.options import DATA_PARALLEL_SIZE, LORA_MODULES, PREFIX_CACHE_MODE, host_options, model_options
from llmc.cli.vllm.command import VllmCommand


class Seconds(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):  # it is outside no range
            self.fail(f"{value} is not a number of seconds.", param, ctx)
        return seconds


SECONDS = Seconds(0, 1e9, min_open=True)
MAX_PIXEL_BYTES = 1 << 30  # of the image tiles of all requests in flight; a small file can make megabytes of them


def _split_origins(ctx: click.Context, param: click.Parameter, value: str) -> list[str]:
    try:
        origins = json.loads(value) if value.lstrip().startswith("[") else value.split(",")
    except ValueError as error:
        raise click.BadParameter("give origins with commas between them, or a JSON list.") from error
    return [origin for item in origins if (origin := str(item).strip().rstrip("/"))]


def _check_key(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise click.BadParameter("the key is empty. Leave the option out to serve without one.")
    return value and value.strip()


@click.command(
    "serve",
    cls=VllmCommand,
    short_help="Serve a model behind the OpenAI and Anthropic APIs.",
    context_settings={"show_default": True},
)
@model_options
@DATA_PARALLEL_SIZE
@host_options
@TOOL_CALL_PARSER
@chat_options
@TEMPLATE_KWARGS
@LORA_MODULES
@click.option("--allow-lora-updates", is_flag=True, help="Let clients load adapters from this host, and unload them.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="PORT", help="0 picks a free one.")
@click.option("--served-model-name", help="The model's name in the API. If given, requests for others get a 404.")
@click.option("--served-model-alias", multiple=True, hidden=True)  # the further values of that
@click.option("--api-key", envvar="LLMC_API_KEY", show_envvar=True, callback=_check_key, help="Require this key.")
@click.option(
    "--allow-origins", default="", metavar="LIST", callback=_split_origins, help="Web origins let in by CORS, or *."
)
@PREFIX_CACHE_MODE
@click.option(
    "--request-timeout", type=SECONDS, default=3600, metavar="SECONDS", help="The longest a request may take."
)
@click.option(
    "--max-queued-requests", type=click.IntRange(0), default=4096, metavar="N", help="Beyond these, requests get a 429."
)
@click.option(
    "--step-timeout", type=SECONDS, default=300, metavar="SECONDS", help="Restart the engine if a step takes longer."
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="debug adds each request's start and end.",
)
@click.option(
    "--vllm-metrics", is_flag=True, help="Also give /metrics under vLLM's names, for gateways and dashboards."
)
@mlc_flags.SERVE
def command(
    host: str,
    port: int,
    served_model_name: str | None,
    api_key: str | None,
    allow_origins: list[str],
    prefix_cache_mode: str,
    request_timeout: float,
    max_queued_requests: int,
    step_timeout: float,
    log_level: str,
    tool_call_parser: str,
    reasoning_parser: str | None,
    chat_template: str | None,
    default_chat_template_kwargs: dict[str, Any],
    vllm_metrics: bool,
    served_model_alias: tuple[str, ...],
    **model: Any,
) -> None:
    """Serve MODEL behind the OpenAI and Anthropic APIs. What is not yet converted or compiled is built first, once.

    \b
    Examples:
      llmc serve HuggingFaceTB/SmolLM2-135M-Instruct
      llmc serve dist/smol --model-lib dist/smol/lib.so --mode server --port 8080
    """
    from llmc.runtime.client.engine_process import EngineProcess
    from llmc.runtime.server.port import bind

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("llmc").addHandler(handler)
    logging.getLogger("llmc").setLevel(log_level.upper())
    with bind(host, port) as listener:
        engines = [EngineProcess()]  # first, so that its imports overlap with those below
        try:
            from llmc.runtime.client.client import EngineClient, EngineSettings
            from llmc.runtime.deploy.deployment import prepare
            from llmc.runtime.frontend.chat_settings import ChatSettings
            from llmc.runtime.server.lifecycle import HttpSettings, serve

            chat = ChatSettings(tool_call_parser, reasoning_parser, chat_template, default_chat_template_kwargs)
            settings = EngineSettings(
                prefix_cache_mode == "radix", step_timeout, request_timeout, max_queued_requests, MAX_PIXEL_BYTES, chat
            )
            deployment = prepare(**model)
            engines += [EngineProcess() for _ in range(1, deployment.replicas)]
            http = HttpSettings(
                served_model_name, api_key, allow_origins, model["allow_lora_updates"], served_model_alias, vllm_metrics
            )
            serve(EngineClient(engines, deployment, settings), listener, http)
        finally:
            for engine in engines:
                engine.kill()
