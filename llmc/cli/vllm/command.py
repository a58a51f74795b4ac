"""A command that also takes vLLM's flags, and its `--config` file, and turns them into llmc's own options."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from llmc.cli.mlc_flags import Abbreviable
from llmc.cli.vllm import flags, translation
from llmc.errors import LlmcError

_EPILOG = (
    "vLLM's flags work too: --tensor-parallel-size, --gpu-memory-utilization, --max-model-len, --max-num-seqs, "
    "--max-num-batched-tokens, --kv-cache-dtype, --dtype, --revision, --config FILE.yaml and more."
)
_SEVERAL = {"--lora-modules": "--lora-modules", "--served-model-name": "--served-model-alias"}  # flags of later values
# Flags of a config file that give way to an option of another name on the command line.
_REPLACED_BY = {"--allowed-origins": "allow_origins", "--speculative-config": "speculative_mode"}
_REPLACED_BY |= dict.fromkeys(("--enable-prefix-caching", "--no-enable-prefix-caching"), "prefix_cache_mode")
_REPLACED_BY |= {"--served-model-alias": "served_model_name", "--lora-modules": "lora_modules"}


def _options(own: set[str]) -> Iterator[click.Option]:
    """Those that a command with its `own` flags gains. Their values go to the context, by flag."""

    def option(spellings: str, switch: bool = False) -> click.Option:
        flag, *others = spellings.split("|")

        def keep(ctx: click.Context, param: click.Parameter, value: object) -> None:
            if value is not None:
                ctx.meta[__name__][flag] = value

        names = [f"vllm_{flag[2:].replace('-', '_')}", f"{flag}/--no-{flag[2:]}" if switch else flag, *others]
        return click.Option(names, hidden=True, default=None, expose_value=False, callback=keep)

    valued = (*flags.OVERRIDES, *flags.IDLE_OPTIONS, *flags.REFUSED, *translation.OPTIONS, "--config")
    yield from (option(flag) for flag in flags.SERVING.split() if flag not in own)
    yield from map(option, " ".join(valued).split())
    yield from (option(one, True) for one in " ".join((*flags.IDLE_SWITCHES, *translation.SWITCHES)).split())


class VllmCommand(Abbreviable):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.epilog = _EPILOG
        self._own = [param for param in self.params if param.name != "served_model_alias"]
        self.params += _options(self._names)

    def abbreviable_options(self) -> list[click.Parameter]:
        """Not vLLM's, or the starts of llmc's own that scripts use would fit several."""
        return self._own

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = ctx.meta[__name__] = {}
        try:
            args = self._respelt(args)
            typed = self._peek(ctx, args)
            stored = self._read_config(Path(typed["vllm_config"])) if "vllm_config" in typed else []
            stored = [one for one in stored if _REPLACED_BY.get(one.partition("=")[0]) not in typed]
            if not isinstance(typed.get("model"), str):  # as in vLLM's container, MODEL may come as --model
                args += [model] if (model := self._peek(ctx, stored + args).get("vllm_model")) else []
            elif "vllm_model" in typed:  # beside MODEL, it is short for --model-lib
                args = ["--model-lib", os.path.expanduser(typed["vllm_model"]), *args]
            rest = super().parse_args(ctx, stored + args)  # the later of two values counts
        except click.NoSuchOption as error:
            raise self._unknown(ctx, error.option_name) from None
        translation.translate(ctx, given)
        return rest

    @property
    def _names(self) -> set[str]:
        return {name for param in self.params for name in (*param.opts, *param.secondary_opts)}

    def _peek(self, ctx: click.Context, args: list[str]) -> dict[str, Any]:
        """The values as typed, by the options' names."""
        return self.make_parser(ctx).parse_args(self.spelt_out(ctx, args))[0]

    def _respelt(self, args: list[str]) -> list[str]:
        """vLLM also takes underscores for dashes, `--flag.key value`, and several values after one flag."""
        end, names, result = args.index("--") if "--" in args else len(args), self._names, list[str]()
        # Otherwise a further value could be MODEL.
        has_model = bool(args) and (not args[0].startswith("-") or any(re.match("--model($|=)", one) for one in args))
        for argument in args[:end]:
            typed, equals, value = argument.partition("=")
            name, dot, _ = typed.partition(".")
            name = name.replace("_", "-")
            if argument.startswith("-") and name in names and (not dot or name in translation.DOTTED):
                argument = name + equals + value
            elif not argument.startswith("-") and (flag := "".join(result[-2:-1])):
                if flag == "--api-key" and has_model:
                    raise LlmcError("llmc takes one --api-key. For several, put a proxy in front of the server.")
                further = _SEVERAL.get(flag) or (flag in (*_SEVERAL.values(), "--limit-mm-per-prompt") and flag)
                if further in names and ("=" in argument or has_model):
                    result.append(str(further))
            result.append(argument)
        return result + args[end:]

    def _read_config(self, path: Path) -> list[str]:
        """Each key is a flag without its dashes."""
        import yaml

        from llmc.files import read_text

        try:
            settings = yaml.safe_load(read_text(path.expanduser())) or {}
        except (yaml.YAMLError, RecursionError, ValueError) as error:  # whose text quotes the line, perhaps with a key
            where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
            raise LlmcError(f"{path} is not valid YAML{where}.") from None
        if not isinstance(settings, dict):
            raise LlmcError(f"{path} should hold flags and their values, such as `max-model-len: 8192`.")
        args = []
        for key, value in settings.items():
            flag = "--" + str(key).replace("_", "-").lstrip("-")
            if flag not in self._names or flag == "--config":
                raise LlmcError(f"{path} has the key {key!r}, which is no option here.{self._hint(flag)}")
            if value is True or (value is False and (flag := f"--no-{flag[2:]}") in self._names):
                args.append(flag)
            elif isinstance(value, list) and flag in _SEVERAL:
                args += [f"{_SEVERAL[flag] if at else flag}={_text(one)}" for at, one in enumerate(value)]
            elif isinstance(value, list) and flag == "--api-key":
                raise LlmcError(f"{path} has a list for {key}, and llmc takes one value.")
            elif value is not None and value is not False:
                args.append(f"{flag}={_text(value)}")
        return args

    def _unknown(self, ctx: click.Context, name: str) -> click.UsageError:
        return click.UsageError(f"llmc {ctx.info_name} has no option {name}.{self._hint(name)}", ctx)

    def _hint(self, name: str) -> str:
        """Only for a slip of the keys or a flag cut short. Another flag that looks alike does something else."""
        if (whole := name.partition(".")[0]) != name and whole in self._names:
            return f" Give {whole} a JSON object."
        shown = [one for param in self._own if not getattr(param, "hidden", False) for one in param.opts]
        known = [*shown, *re.findall(r"--[\w-]+", " ".join((*flags.OVERRIDES, *translation.OPTIONS)))]
        near = [one for one in known if one.startswith(name)] or difflib.get_close_matches(name, known, 1, 0.88)
        return f" Did you mean {' or '.join(near[:3])}?" if near else ""


def _text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
