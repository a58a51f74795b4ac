"""What the families that see read alike from their configs."""

from typing import Any, Literal

from llmc.compiler.families.settings import Settings

ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh"]] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
Colour = tuple[float, float, float]


def check_processor(processor: Settings) -> None:
    for key in ("do_resize", "do_rescale", "do_normalize"):
        processor.choice(key, True)
    if abs(processor.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        processor.refuse("rescale_factor", "It implements 1/255.")


def colours(processor: Settings, mean: Colour, deviation: Colour) -> dict[str, Any]:
    """The encoder's fields for normalizing pixels."""
    return {
        "mean": processor.numbers("image_mean", 3) if "image_mean" in processor else mean,
        "deviation": processor.numbers("image_std", 3) if "image_std" in processor else deviation,
    }


def square_side(config: Settings, key: str, default: int) -> int:
    """A size that is written as one number, or as two equal ones."""
    value = config.values.get(key)
    if not isinstance(value, list):
        return config.count(key, default)
    height, width = config.numbers(key, 2)
    if height != width:
        config.refuse(key, "It implements squares.")
    return int(height)
