"""Reads each maker's settings for the checkpoints of mixed.py."""

import re

from llmc.abi import GROUP
from llmc.compiler.checkpoint.mixed import Mixed, Rule
from llmc.compiler.families.settings import Settings
from llmc.weight_format import FLOAT, FP4, FP8, INTEGER_BITS, NVFP4, Dtype, MatrixFormat

_LAYERS, _LINEAR = "layers", r"re:(?!.*embed_tokens)"  # patterns for the layers' matrices, and for the head too
_MODELOPT = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, "FP8_PB_WO": FP8, "MXFP8": FP8}
_MODELOPT |= {"NVFP4": NVFP4, "W4A16_NVFP4": NVFP4, "W4A8_NVFP4_FP8": NVFP4, "MXFP4": FP4}


def _names(settings: Settings, *keys: str) -> list[str]:
    for key in keys:
        names = settings.values.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            settings.malformed(key, "a list of names")
    return [name for key in keys for name in settings.values.get(key) or []]


def _plain(settings: Settings, *keys: str) -> list[Rule]:
    return [Rule(name, FLOAT) for name in _names(settings, *keys)]


def _block(settings: Settings, key: str) -> tuple[int, ...]:
    block = tuple(map(int, settings.numbers(key, 2))) if key in settings else ()
    if block and (block[1] % GROUP or not all(block)):
        settings.refuse(key, f"It implements blocks whose width is a multiple of {GROUP}.")
    return block


def _integers(pattern: str, settings: Settings, bits_key: str, symmetric: bool, size: int) -> Rule:
    if size != -1 and (not size or size % (GROUP // 2)):
        settings.refuse("group_size", f"It implements multiples of {GROUP // 2}, and -1.")
    bits, group = settings.choice(bits_key, *INTEGER_BITS), GROUP if size == -1 or size % GROUP == 0 else GROUP // 2
    return Rule(pattern, MatrixFormat.of_bits(bits, not symmetric, group=group), size)


def fp8(packing: Settings, dtype: Dtype) -> Mixed:
    packing.choice("fmt", "e4m3")
    rules = (*_plain(packing, "modules_to_not_convert", "ignored_layers"), Rule(_LAYERS, FP8))
    return Mixed("fp8", dtype, rules, _block(packing, "weight_block_size"))


def modelopt(packing: Settings, dtype: Dtype) -> Mixed:
    """hf_quant_config.json has the settings one level down."""
    packing = packing.section("quantization") if "quantization" in packing else packing
    rules, layers = _plain(packing, "ignore", "exclude_modules"), packing.section("quantized_layers")
    rules += [Rule(name, _MODELOPT[layers.section(name).choice("quant_algo", *_MODELOPT)]) for name in layers.values]
    algorithm = packing.choice("quant_algo", "MIXED_PRECISION", *_MODELOPT)
    rules += [Rule(_LINEAR, _MODELOPT[algorithm])] if algorithm in _MODELOPT else []
    return Mixed(_name(rules, "modelopt"), dtype, tuple(rules), (128, 128))


def is_uniform_integers(packing: Settings) -> bool:
    """Whether a compressed-tensors checkpoint has one kind of matrix, of integers."""
    groups = packing.section("config_groups")
    return len(groups.values) < 2 and all(
        groups.section(n).section("weights").values.get("type") != "float" for n in groups.values
    )


def compressed_tensors(packing: Settings, dtype: Dtype) -> Mixed:
    groups, rules, block = packing.section("config_groups"), list[Rule](), tuple[int, ...]()
    for group in map(groups.section, groups.values):
        weights = group.section("weights").with_defaults(num_bits=8)
        if weights.choice("type", "int", "float") == "int":
            weights.choice("num_bits", 4, 8)
            size = weights.count("group_size", -1, least=-1)
            rule = _integers("", weights, "num_bits", weights.flag("symmetric", True), size)
        elif weights.choice("num_bits", 8, 4) == 8:
            rule, block = Rule("", FP8), _block(weights, "block_structure") or block
        else:
            rule = Rule("", NVFP4 if weights.choice("group_size", 16, 32) == 16 else FP4)
        rules += [rule._replace(pattern=_LINEAR if name == "Linear" else name) for name in _names(group, "targets")]
    rules.sort(key=lambda rule: (rule.pattern == _LINEAR, rule.pattern.startswith("re:")))  # the most particular first
    return Mixed(_name(rules, "compressed-tensors"), dtype, (*_plain(packing, "ignore"), *rules), block)


def auto_round(packing: Settings, dtype: Dtype) -> Mixed:
    def rule(pattern: str, settings: Settings) -> Rule:
        if (bits := settings.count("bits")) >= 16:
            return Rule(pattern, FLOAT)
        if not (kind := str(settings.values.get("data_type", "int"))).startswith("int"):
            if not re.match(r"mx_fp|nv_fp|fp8|fp$", kind) or re.search("e5m|e3m", kind) or bits not in (4, 8):
                settings.refuse("data_type", "It implements integers, FP8 (E4M3), MXFP4 and NVFP4.")
            return Rule(pattern, FP8 if bits == 8 else NVFP4 if kind.startswith("nv") else FP4)
        return _integers(pattern, settings, "bits", settings.flag("sym", True), settings.count("group_size", least=-1))

    kinds = ("auto_gptq", "gptqmodel", "auto_awq", "llm_compressor", "fp8_static", "fp8")
    layout = packing.choice("packing_format", *(f"auto_round:{kind}" for kind in kinds), "auto_round")
    extra, rules = packing.section("extra_config"), []
    for name in extra.values:
        pattern = name if re.fullmatch(r"[\w.]+", name) else f"re:.*(?:{name})"
        rules.append(rule(pattern, extra.section(name).with_defaults(**packing.values)))
    rules.append(usual := rule(_LAYERS, packing))
    version = 1 if layout.endswith("auto_gptq") else 2
    return Mixed("auto-round", "float16" if usual.format.is_integer else dtype, tuple(rules), gptq_version=version)


def _name(rules: list[Rule], otherwise: str) -> str:
    formats = {rule.format for rule in rules}
    return "nvfp4" if NVFP4 in formats else "fp8" if formats - {FLOAT} == {FP8} else otherwise
