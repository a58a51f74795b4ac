"""The settings that size an engine."""

from typing import Literal

from pydantic import Field

from llmc.files import Frozen
from llmc.runtime.messages import packing
from llmc.runtime.messages.step import (
    ADAPTIVE_DRAFT_TOKENS,
    MAX_TREE_TOKENS,
)

Mode = Literal["local", "interactive", "server"]
SpeculativeMode = Literal["disable", "ngram", "small_draft", "medusa"]


class EngineConfig(Frozen):
    """What the user asked for. None leaves the choice to the mode."""

    mode: Mode = "local"
    gpu_memory_utilization: float = 0.85
    device_memory: int | None = None
    max_num_sequence: int | None = None
    max_total_seq_length: int | None = None
    prefill_chunk_size: int | None = None
    context_window_size: int | None = None
    max_loras: int = 0  # slots for LoRA adapters
    speculative_mode: SpeculativeMode = "disable"
    spec_draft_length: int = Field(default=0, lt=MAX_TREE_TOKENS)  # 0 lets it adapt

    @property
    def draft_tokens(self) -> int:
        """The most for one sequence in a step."""
        return 0 if self.speculative_mode == "disable" else self.spec_draft_length or ADAPTIVE_DRAFT_TOKENS

    @property
    def spare_indices(self) -> int:
        return 0 if self.speculative_mode == "disable" else packing.SPARE_INDICES
