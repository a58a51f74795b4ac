"""Sizes that are compiled into a library and that the runtime counts on. A change needs a new INTERFACE_VERSION.

compiler/kernels/common/backend.h has the kernels' side.
"""

PAGE_TOKENS = 16
MAX_TOP_LOGPROBS = 20
SAMPLE_ROW_WORDS = 16  # how one row of logits is to be sampled
SAMPLED_WORDS = 2 + 2 * MAX_TOP_LOGPROBS  # (token, logprob) of the draw, then of the likeliest
MAX_DRAFTING_SEQUENCES = 32  # a larger batch has no guesses
