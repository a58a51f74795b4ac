"""Turns the vLLM flags that a command was given into the values of its own options."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from llmc.cli.vllm import flags
from llmc.errors import LlmcError
from llmc.overrides import override_pairs

Value = TypeVar("Value")

# Those that have code of their own below.
OPTIONS = ("--model --dtype --revision --load-format --speculative-config|-sc --allowed-origins --download-dir",)
SWITCHES = ("--enable-prefix-caching",)
DOTTED = frozenset(re.findall(r"[\w-]+", " ".join((*flags.IDLE_OPTIONS, *flags.REFUSED))))  # their keys do not matter


def translate(ctx: click.Context, given: Mapping[str, Any]) -> None:
    """`given` has the values by flag. This changes `ctx.params`."""
    params = ctx.params
    for flag, (remedy, *harmless) in _among(flags.REFUSED, given).items():
        if given[flag] not in harmless:
            raise LlmcError(f"llmc cannot honour {flag}. {remedy}")
    for flag, reason in _among(flags.IDLE_SWITCHES | flags.IDLE_OPTIONS, given).items():
        _note(flag if given[flag] is not False else f"--no-{flag[2:]}", reason)
    for flag, reason in _among({flags.SERVING: f"it changes nothing in llmc {ctx.info_name}"}, given).items():
        _note(flag, reason)

    sizes = {key: _size(flag, given[flag]) for flag, key in _among(flags.OVERRIDES, given).items()}
    if sizes and ctx.get_parameter_source("mode") == ParameterSource.DEFAULT and params["mode"]:
        params["mode"] = "server"  # as vLLM does, fill the memory that is allowed
    if "--speculative-config" in given:
        sizes |= _speculation(params, given["--speculative-config"])
    _add_overrides(params, {key: value for key, value in sizes.items() if value})

    if (dtype := given.get("--dtype", "auto")) not in flags.DTYPES:
        raise LlmcError(f"--dtype must be one of {', '.join(flags.DTYPES)}, not {dtype!r}.")
    params["dtype"] = flags.DTYPES[dtype]
    if given.get("--dtype") == "auto" and not params["quantization"]:
        _note("--dtype auto", "llmc quantizes a 16-bit checkpoint, unless you name a type such as bfloat16")
    if "--download-dir" in given:  # before the Hub's client is imported, here or in a child
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(given["--download-dir"]))
    if "--revision" in given:
        _pick_revision(params, given["--revision"])
    if params["quantization"] in flags.STORED_FORMATS:
        _check_stored(params["model"], params["quantization"])
        params["quantization"] = None
    if given.get("--load-format") == "dummy" and "random_weights" in params:
        params["random_weights"] = True
    elif "--load-format" in given:
        _note("--load-format", "llmc tells the format from the files")
    if "--enable-prefix-caching" in given and "prefix_cache_mode" in params:
        params["prefix_cache_mode"] = "radix" if given["--enable-prefix-caching"] else "disable"
    if "lora_modules" in params:
        params["lora_modules"] = tuple(map(_named_adapter, params["lora_modules"]))
    if "api_key" in params and not params["api_key"] and (key := os.environ.get("VLLM_API_KEY", "").strip()):
        if given:
            params["api_key"] = key
        else:  # a line without vLLM's flags may be older than they are, and its clients send no key
            click.echo("This server needs no key, although VLLM_API_KEY is set. Set LLMC_API_KEY.", err=True)
    if "--allowed-origins" in given and "allow_origins" in params:
        own = next(param for param in ctx.command.params if param.name == "allow_origins")
        params["allow_origins"] = own.process_value(ctx, given["--allowed-origins"])


def _among(table: Mapping[str, Value], given: Mapping[str, Any]) -> dict[str, Value]:
    """The table's values for the flags that were given."""
    listed = ((spellings.partition("|")[0], value) for names, value in table.items() for spellings in names.split())
    return {flag: value for flag, value in listed if flag in given}


def _note(flag: str, reason: str) -> None:
    click.echo(f"Ignoring {flag}: {reason}.", err=True)


def _size(flag: str, text: str) -> str:
    """vLLM reads 32k as 32,000 and 32K as 32,768. Its `auto` length is what fits, which is llmc's default."""
    if flag == "--max-model-len" and text in ("auto", "-1"):
        return ""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text):
        return str(round(float(match[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[match[2]]))
    return text or "''"


def _named_adapter(text: str) -> str:
    """vLLM takes a JSON object in place of NAME=PATH."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return "{name}={path}".format_map(json.loads(text))
    return text


def _add_overrides(params: dict[str, Any], added: dict[str, str]) -> None:
    if not added:
        return
    own = dict(override_pairs(params["overrides"]))
    for key, value in added.items():
        if own.get(key, value) != value:
            raise LlmcError(f"{key} is {own[key]} in --overrides, and {value} by vLLM's flag for it. Give it once.")
    params["overrides"] = own | added


def _speculation(params: dict[str, Any], text: str) -> dict[str, str]:
    """Gives the override for the length of a draft."""
    try:
        config = dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise LlmcError('--speculative-config takes a JSON object, such as {"method": "ngram"}.') from error
    model, length = config.pop("model", None), config.pop("num_speculative_tokens", "")
    method = str(config.pop("method", "ngram" if model == "ngram" else "draft_model"))
    if method not in flags.SPECULATIVE_MODES:
        raise LlmcError(
            f"llmc cannot honour --speculative-config with the method {method!r}. "
            f"It has {', '.join(flags.SPECULATIVE_MODES)}; choose one, or leave the flag out."
        )
    if config:
        _note(f"{', '.join(config)} in --speculative-config", "llmc tunes its drafts as it runs")
    params["speculative_mode"] = flags.SPECULATIVE_MODES[method]
    if model and method != "ngram":
        params["additional_models"] = str(model)
    return {"spec_draft_length": str(length)}


def _pick_revision(params: dict[str, Any], revision: str) -> None:
    from llmc.hub import hub_name

    if not (name := hub_name(model := params["model"])):
        return _note("--revision", f"{model} is not on the Hub")
    if "@" in name:
        raise LlmcError(f"{model} names a revision already. Leave out --revision.")
    repository, colon, tag = name.partition(":")
    params["model"] = f"HF://{repository}@{revision}{colon}{tag}"
    if "served_model_name" in params:
        params["served_model_name"] = params["served_model_name"] or model


def _check_stored(model: str, name: str) -> None:
    from llmc.config import CONFIG_FILE
    from llmc.runtime.deploy.origins import model_origin

    if not (Path(model).expanduser() / CONFIG_FILE).exists() and model_origin(model).default_quantization:
        hint = " For FP8's speed on an H100 or H200, add --overrides activation_dtype=int8." if name == "fp8" else ""
        raise LlmcError(
            f"{model} is not quantized, and llmc does not make {name} weights. Give a checkpoint that has them, "
            f"or one of llmc's schemes, such as --quantization q8f16_1.{hint}"
        )
    _note(f"--quantization {name}", "the weights are served as they are stored")
