"""Every operation that a model's functions can call, with its arguments. This is the only place that declares them.

header.py turns each of HAND_WRITTEN into a C++ struct and an export, and generated/build.py turns each of GENERATED
into a kernel's parameters. Python calls both kinds by keyword. Besides plain numbers, there are two element types:

    stored  the library's dtype: scales, zeros, unquantized matrices and the KV cache, unless that is FP8
    act     activations between two kernels: float32 on the CPU, and `stored` on CUDA

The residual stream, logits, norm weights and biases are always float32.
"""

from llmc.abi import CODINGS, GROUP, LORA_GROUP, SAMPLE_ROW, SAMPLED_TOKEN, SEQUENCE
from llmc.compiler.kernels.arguments import Choice, Derived, In, InOut, Op, Out, Scratch, Struct

# In the back end's own layout: strips of 32 rows, one after another, each of strip_bytes().
MATRIX = Struct(
    "Matrix",
    "constexpr int64_t strip_bytes() const;",
    data=In("u8"),
    rows=int,  # a multiple of STRIP_ROWS
    columns=int,  # a multiple of COLUMN_TILE; those beyond the input's width hold the weight 0
    # Its format, which is one of KERNEL_FORMATS in llmc/weight_format.py.
    bits=int,  # 0 for stored values
    zeros=False,
    coding=Choice("Coding", *CODINGS),
    group=GROUP,
)
NORM = Struct(
    "Norm",
    weight=In("f32", optional=True),  # without it there is no norm
    bias=In("f32", optional=True),  # with it this is a layer norm, and otherwise an RMS norm
    eps=0.0,
)
ACTIVATION = Choice("Activation", "identity", "silu", "gelu_tanh", "gelu", "relu2")
# These are the step's inputs of the same meaning; see llmc/abi.py.
BATCH = Struct(
    "Batch",
    positions=In("i32", "tokens"),
    slots=In("i32"),
    tree_masks=In("u64"),
    sequence=In(SEQUENCE, "sequences"),
    pages=In("i32"),  # the tail
)

# Adds norm(x) * A^T * B^T to a product, with each token's own adapter. A fused matrix has an A for each segment.
# The matrix's block in a slot is, with zeros for all padding:
#   A         stored [segments, rank, the input's width in whole tiles]
#   B         stored, times the adapter's scale. CPU: [strips, rank, 32 rows]. CUDA: [rank / 16, weight.rows, 16].
#   segment   u8 [weight.rows / LORA_ROWS], in whole lines
LORA = Struct(
    "Lora",
    weights=In("u8", "slots, slot_lines, _", optional=True),  # with no slots there is no such term
    groups=In(LORA_GROUP, optional=True),  # the step's tail. Each token is in one.
    group_count=Derived(),
    line=0,  # where the block starts
    next_lines=0,  # of the block after it, which is likely to be read next
    rank=0,  # a multiple of LORA_RANKS
    segments=0,
)

# out = residual + activation(permute(norm(x)) * weight^T + bias + added)
LINEAR = Op(
    "linear",
    x=In("any", "tokens, width"),  # f32 if there is a norm, otherwise act; the width is a multiple of 8
    norm=NORM,
    # [weight.columns]: column j takes input permutation[j]. Without it, width <= weight.columns < width + 64.
    permutation=In("i32", optional=True),
    weight=MATRIX,
    int8_copy=In("u8", optional=True),  # of the matrix. With it, large steps have 8-bit activations; see cuda/w8a8.cuh.
    bias=In("f32", optional=True),  # [weight.rows]
    added=In("act", optional=True),  # [tokens, weight.rows]; on every rank, unlike the bias
    lora=LORA,  # takes the place of `added`
    activation=ACTIVATION,
    gated=False,  # each strip is 16 gate rows and then their 16 up rows, and gives 16 outputs: activation(gate) * up
    residual=In("f32", optional=True),  # like `out`; never with an activation
    summed=False,  # the ranks' results will be added, so only rank 0 adds the bias and the residual
    float_out=False,  # otherwise `out` is act; always true with a residual, and never with an activation
    # With these the back end may lay `x` or `out` out as its GEMM reads them, which saves a pass. Set both or neither
    # for a tensor between two quantized matrices that nothing else reads. Its width is a multiple of COLUMN_TILE, its
    # writer is gated, and its reader has no norm, permutation or LoRA term. Neither has an INT8 copy.
    private_x=False,
    private_out=False,
    scratch=Scratch(),
    out=Out("any", "tokens, outputs"),  # outputs is a multiple of 8; the matrix's further rows are padding
)

# out[t, h] = x[t, h] * weight[h]^T for each head h, and then the last `passed` dims of x[t, h] as they are
HEAD_LINEAR = Op(
    "head_linear",
    x=In("act", "tokens, width"),  # [tokens, heads, inputs + passed]; inputs is a multiple of 16, and passed of 8
    heads=int,
    weight=MATRIX,  # the heads' matrices one after another, each in whole strips
    passed=0,
    appended=In("act", "_, appended_width", optional=True),  # copied after each token's last head; a multiple of 8
    scratch=Scratch(),
    out=Out("act", "tokens, outputs"),  # [tokens, heads, a head's rows + passed], and `appended`
)

# How a token chooses its experts. Ties go to the lower index. Whatever the logits hold, NaN included, a token gets
# `top_k` different experts that exist.
ROUTER = Struct(
    "Router",
    logits=In("f32", "_, stride"),  # [tokens, stride]: one for each expert, then the shared expert's if that is gated
    experts=int,  # at most MAX_EXPERTS
    top_k=int,  # at most MAX_TOP_K
    sigmoid=False,  # an expert's score is the sigmoid of its logit; otherwise the softmax over all experts
    score_bias=In("f32", optional=True),  # [experts]: added to the scores for choosing, but not for weighing
    groups=1,  # equal runs of neighbouring experts; at most 32. A group scores the sum of its best two biased scores.
    top_groups=1,  # experts are chosen only from so many of the best groups
    normalized=False,  # the chosen experts' scores are divided by their sum ...
    scale=1.0,  # ... and multiplied by this, which gives their weights
    expert_scales=In("f32", optional=True),  # [experts]: each weight is also multiplied by its expert's
    # The last of `experts` is the shared one, and is the last of every token's `top_k`. The rest is about the others.
    last_is_shared=False,
    shared_gated=False,  # the shared expert's weight is the sigmoid of its logit, and otherwise 1
)

# out = residual + shared + the sum, over a token's experts, of weight * (activation(norm(x) * up^T) * down^T)
# `up` and `down` hold the experts' matrices one after another, each in whole strips, and the biases follow their rows.
# `down` has as many columns as an expert's `up` has outputs, rounded up to whole tiles.
EXPERTS = Op(
    "experts",
    x=In("f32", "tokens, width"),
    norm=NORM,  # never absent
    router=ROUTER,
    permutation=In("i32", optional=True),  # [experts, up.columns]: each expert's own, as in LINEAR
    up=MATRIX,
    up_bias=In("f32", optional=True),
    activation=ACTIVATION,
    gated=False,  # as in LINEAR
    # If not 0, a gated output is g * sigmoid(1.702 * g) * (clamp(up, -limit, limit) + 1), with g = min(gate, limit).
    limit=0.0,
    down=MATRIX,  # its format may differ from that of `up`
    down_bias=In("f32", optional=True),
    shared=In("f32", optional=True),  # like `out`: the result of a shared expert apart, or this rank's term of it
    residual=In("f32", optional=True),  # like `out`
    summed=False,  # the ranks' results will be added, so only rank 0 adds down_bias and the residual
    scratch=Scratch(),
    out=Out("f32"),  # like `x`
)

# out[t] = residual[t] + scale * table[id - first_id], or without the last term if the id is not in this rank's table.
EMBED = Op(
    "embed",
    ids=In("i32", "tokens"),  # an id below 0 stands for last_tokens[-1 - id]
    last_tokens=In("i32"),
    table=MATRIX,
    first_id=Derived(),
    id_count=Derived(),  # rows of the table that are not padding
    scale=1.0,
    replacements=In("f32", optional=True),  # [any, width]: id >= vocab takes row id - vocab, not scaled
    vocab=int,
    residual=In("f32", optional=True),  # like `out`
    summed=False,  # each rank has some of the rows, and only rank 0 adds the replacements and the residual
    out=Out("f32", "tokens, width"),
)

# out = residual + norm(x)
NORMALIZE = Op("normalize", x=In("f32", "tokens, width"), norm=NORM, residual=In("f32", optional=True), out=Out("f32"))

# stream = (stream + norm(x)) * scale, and then out = next_norm(stream), saturated to its type
JOIN = Op(
    "join",
    stream=InOut("f32", "tokens, width"),  # the width is a multiple of 8, at most 16,384
    x=In("f32"),
    norm=NORM,  # never absent
    other=In("f32", optional=True),  # with it, x stands for x_norm(x) + other_norm(other)
    x_norm=NORM,
    other_norm=NORM,
    scale=In("f32", optional=True),  # one number
    next_norm=NORM,
    out=Out("act"),
)

# out[r] = x[rows[r]], for rows of `words` 32-bit words
GATHER_ROWS = Op("gather_rows", x=In("u32"), words=int, rows=In("i32", "count"), out=Out("u32"))

# out[s] = the mean, or the maximum, of x from row first[s] to the last new token of sequence s. That is never no row.
POOL_ROWS = Op(
    "pool_rows",
    x=In("f32", "_, width"),
    first=In("i32"),
    sequence=In(SEQUENCE, "sequences"),
    maximum=False,
    out=Out("f32"),
)

# Norms and rotates queries and keys, writes keys and values to the cache, and attends. New token i of a sequence has
# index length - count + i. It sees the indices up to its own, except those that its tree mask hides and, if there is a
# window, those at or below its position - window.
ATTENTION = Op(
    "attention",
    qkv=In("act"),  # [tokens, the heads of the queries and then those that kv_source names, head_dim]
    # projected  kv_heads keys, and then as many values
    # keys       only the keys: a value is its key before that is normed and rotated
    # cached     none: an earlier call has cached them, so nothing is written and `batch.slots` is not read
    kv_source=Choice("KvSource", "projected", "keys", "cached"),
    heads=int,  # a multiple of kv_heads; neighbours share a KV head
    head_dim=int,  # this and the next three are a HeadShape (sizes.py), for each of which the kernels are compiled
    # If not 0, this is latent attention: only keys are cached, and so many of their first dims serve as the values.
    # key_norm covers just those dims, and RoPE starts after them. Queries have no norm.
    latent_dim=0,
    fp8=False,  # the cache holds E4M3 floats, with no scale. Values beyond 448 are clamped.
    causal=True,  # otherwise every token sees its whole sequence, and there are neither trees nor windows
    query_norm=NORM,  # RMS, over one head
    key_norm=NORM,
    value_norm=False,  # RMS too, with no weight, and with key_norm's eps
    rope=In("f32", "_, _, rope_pairs", optional=True),  # from ROPE_TABLE; rotates (i, i + rope_pairs)
    batch=BATCH,
    # The last axis is 16 tokens of a head that is padded to a multiple of 32, in an order of the back end's choosing.
    # Pages are reused without clearing, so what lies beyond a sequence's length, or behind its window, must not reach
    # its result. Page numbers behind a window stay in range, but name other sequences' pages.
    cache=InOut("any", "_, cache_pages, kv_heads, page_halves, page_values"),  # the kernel gets only the slice `layer`
    layer=int,
    scale=float,
    softcap=0.0,  # 0 is off
    window=0,  # 0 is off
    sinks=In("f32", optional=True),  # [heads]: one more score in each head's softmax, not scaled, and with no value
    scratch=Scratch(),
    out=Out("act"),  # [tokens, heads, latent_dim or head_dim]
)

# A cache group of recurrent states. A slot holds one sequence's, or a snapshot. Each head has a matrix [key_dim,
# value_dim], in an order of the back end's choosing, and the last inputs of its convolution. llmc/abi.py has the sizes.
#
# In BATCH, a sequence's page table is two slots: the source of its state, or -1 for zeros, and the target. With the
# target -1 its tokens are a chain of drafts, in a step of at most 64 tokens: they go into the journal, from which
# `replay_states` applies those that are accepted. A token's entry in `slots` is -1, or else where to keep a snapshot of
# the state after it; such a token is the last of a page. No slot is written by one sequence and used by another.
STATES = Struct(
    "States",
    data=InOut("f32", "_, slots, heads, state_floats"),  # by layer
    journal=InOut("f32", "_, journal_rows, _, journal_floats"),  # by layer, the step's token and head
    layer=int,
    key_dim=int,  # 32, 64 or 128; 0 for SHORT_CONV
    value_dim=int,  # a multiple of 16, and for RECURRENCE at most 128
)

# Gated DeltaNet, or without the delta rule Mamba-2, which calls q, k and v C, B and x. For each head and token:
#   q, k, v = silu(convolution over the last CONV_TAPS tokens);  dt = clamp(softplus(dt + dt_bias))
#   S *= exp(-exp(a_log) * dt)
#   S += outer(k, sigmoid(beta) * (v - S^T k)) with the delta rule, where |k| is made 1 and |q| key_dim^-0.5
#   S += outer(k, dt * v) without it
#   out = norm(S^T q + skip * v) * silu(z)
RECURRENCE = Op(
    "recurrence",
    # All q, k, v and z, then dt and, with the delta rule, beta. The last two are each padded to a multiple of 8.
    projected=In("act", "tokens, width"),
    key_heads=int,  # of q and k; neighbouring heads share one
    conv_weight=In("f32"),  # [CONV_TAPS, q, k and v], the oldest token's first
    conv_bias=In("f32", optional=True),
    a_log=In("f32"),  # [heads], as are the next two
    dt_bias=In("f32"),
    skip=In("f32", optional=True),
    dt_min=0.0,
    dt_max=0.0,  # 0 is off
    delta_rule=bool,
    norm=NORM,  # RMS, over one head
    batch=BATCH,
    states=STATES,
    scratch=Scratch(),
    out=Out("any"),  # [tokens, heads, value_dim]: act with a norm, and otherwise f32
)

# out = C * convolution(B * x). The state has one head, whose values are the channels.
SHORT_CONV = Op(
    "short_conv",
    projected=In("act"),  # [tokens, B, C and x]
    weight=In("f32"),  # [taps, channels], the oldest token's first
    taps=int,  # at most CONV_TAPS
    bias=In("f32", optional=True),
    batch=BATCH,
    states=STATES,
    out=Out("act"),
)

# An RMS norm over each of a row's equal groups, which are multiples of 16 wide.
GROUP_NORM = Op(
    "group_norm",
    x=In("f32", "tokens, width"),
    groups=int,
    group_width=int,  # without padding, and over all the ranks that share the group
    norm=NORM,  # its weight is [width]
    # If each rank has only a part of one group: PART_SQUARES of all `ranks`, of which each `sharers` have a group.
    squares=In("f32", "_, gathered", optional=True),
    ranks=1,
    sharers=1,
    first_sharer=Derived(),
    out=Out("act"),
)

# out = x * sigmoid(gate), where the width is a multiple of 8
SIGMOID_GATE = Op("sigmoid_gate", x=In("act", "tokens, width"), gate=In("act"), out=Out("act"))

# A sample is the argmax of logit / temperature + gumbel() over the tokens that pass the filters. It is also written to
# last_tokens[seq_index] (0 in place of -1) and, if the row has a penalty, counted in counts[seq_index].
SAMPLE = Op(
    "sample",
    logits=In("f32", "rows, stride"),  # the stride is a multiple of 32, at least `vocab`
    vocab=int,  # logits from here on do not exist
    usable=int,  # ids from here on count in logprobs, but are neither sampled nor listed among the likeliest
    softcap=0.0,
    row=In(SAMPLE_ROW),
    extras=In("i32"),  # the step's tail
    counts=InOut("u32"),  # [sequence indices, stride]: times in the output, plus IN_PROMPT
    last_tokens=InOut("i32"),
    scratch=Scratch(),
    out=Out(SAMPLED_TOKEN),
)

# Collectives, which give every rank the same bits. ALL_GATHER turns [rows, row_bytes] on each rank into
# [rows, ranks, row_bytes], where row_bytes is a multiple of 16.
ALL_REDUCE = Op(
    "all_reduce",
    x=In("f32", "rows, width"),
    # What rank 0 has added to its term, if every rank has it. The rest may then be sent as `act`, for a width that is a
    # multiple of 8.
    residual=In("f32", optional=True),
    scratch=Scratch(),
    out=Out("f32"),
)
ALL_GATHER = Op("all_gather", x=In("any", "rows"), row_bytes=int, scratch=Scratch(), out=Out("any"))

HAND_WRITTEN: tuple[Op, ...] = (
    LINEAR,
    EXPERTS,
    EMBED,
    NORMALIZE,
    GATHER_ROWS,
    POOL_ROWS,
    ATTENTION,
    SAMPLE,
    ALL_REDUCE,
    ALL_GATHER,
)
HAND_WRITTEN += (RECURRENCE, SHORT_CONV, GROUP_NORM, SIGMOID_GATE, JOIN, HEAD_LINEAR)
# Few models call these, so the sources whose names start with their symbols are compiled only for those that do.
OPTIONAL = (EXPERTS, RECURRENCE, SHORT_CONV, JOIN, HEAD_LINEAR)
W8A8 = "w8a8"  # likewise the start of the sources for a matrix's `int8_copy`

# ---- Cold operations. generated/ops.py has what each computes. They take only numbers and arrays with whole shapes.

ROPE_TABLE = Op(
    "rope_table",
    positions=In("i32", "tokens"),
    frequencies=In("f32", "pairs"),
    magnitude=float,
    out=Out("f32", "tokens, 2, pairs"),
)
TO_ACTIVATIONS = Op("to_activations", x=In("f32", "rows, width"), out=Out("act", "rows, width"))
ADD = Op("add", x=In("act", "rows, width"), y=In("act", "rows, width"), out=Out("act", "rows, width"))
CONCATENATE = Op("concatenate", x=In("act", "rows, first"), y=In("act", "rows, second"), out=Out("act", "rows, width"))
MULTIPLY_SLICE = Op(
    "multiply_slice", x=In("act", "rows, width"), y=In("act", "rows, whole"), first=int, out=Out("act", "rows, width")
)
CUT_PATCHES = Op(
    "cut_patches",
    pixels=In("u8", "side, side, 3"),
    colours=In("f32", "2, 3"),  # the means of red, green and blue, and then their deviations
    patch=int,
    blank_rows=int,
    out=Out("act", "rows, width"),
)
SUM_SQUARES = Op(
    "sum_squares",
    qkv=In("act", "tokens, width"),
    query_weight=In("f32", "queries"),  # only their lengths are used
    key_weight=In("f32", "keys"),
    out=Out("f32", "tokens, 2"),
)
WIDE_NORM = Op(
    "wide_norm",
    qkv=In("act", "tokens, width"),
    squares=In("f32", "tokens, 2"),
    query_weight=In("f32", "queries"),
    key_weight=In("f32", "keys"),
    all_queries=int,  # how many squares each sum has
    all_keys=int,
    eps=float,
    clip=float,  # 0 is off
    out=Out("act", "tokens, width"),
)
PART_SQUARES = Op("part_squares", x=In("f32", "tokens, width"), out=Out("f32", "tokens, 4"))
SCALE_QUERIES = Op(
    "scale_queries",
    qkv=In("act", "tokens, width"),
    positions=In("i32", "tokens"),
    query_width=int,
    growth=float,
    period=int,
    out=Out("act", "tokens, width"),
)

GENERATED: tuple[Op, ...] = (
    PART_SQUARES,
    SCALE_QUERIES,
    ROPE_TABLE,
    TO_ACTIVATIONS,
    ADD,
    CUT_PATCHES,
    SUM_SQUARES,
    WIDE_NORM,
)
GENERATED += (
    CONCATENATE,
    MULTIPLY_SLICE,
)
