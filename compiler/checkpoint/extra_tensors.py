"""Tensors that training and serving tools save beside a model's own, and that play no part in its output."""

import logging
from collections.abc import Collection

log = logging.getLogger(__name__)

# The last words of the names of buffers that can be computed again, and of the scales of other engines' FP8 caches.
BUFFERS = {"position_ids", "masked_bias", "causal_mask", "_extra_state", "num_batches_tracked"}
BUFFERS |= {"k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"}
# The first words of the names of heads for rewards, values and classes, and of a trainer's state.
OTHER_HEADS = {"v_head", "value_head", "reward_head", "score", "classifier", "multiple_choice_head", "optimizer"}


def without_extras(unused: Collection[str]) -> list[str]:
    """Those of the `unused` tensors that may belong to the model. The others get a note."""
    extras = sorted(
        name for name in unused if name.rpartition(".")[2] in BUFFERS or name.partition(".")[0] in OTHER_HEADS
    )
    if extras:
        others = f" and {len(extras) - 1} more tensors" if len(extras) > 1 else ""
        log.warning(f"Note: leaving aside {extras[0]}{others}, which the model does not use.")
    return sorted({*unused} - {*extras})
