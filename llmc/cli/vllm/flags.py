"""vLLM's flags, by what becomes of each. A flag's other spellings follow it after `|`."""

# These set a key of --overrides.
OVERRIDES = {
    "--tensor-parallel-size|-tp": "tensor_parallel_shards",
    "--gpu-memory-utilization": "gpu_memory_utilization",
    "--max-model-len": "context_window_size",
    "--max-num-seqs": "max_num_sequence",
    "--max-num-batched-tokens": "prefill_chunk_size",
    "--kv-cache-dtype": "kv_cache_dtype",
    "--max-loras": "max_loras",
    "--max-lora-rank": "max_lora_rank",
}

_AHEAD = "llmc compiles ahead of time, and chooses its own kernels and CUDA graphs"
_LOG = "use --log-level, and /metrics"
_IMAGES = "llmc has its own limits on images, and runs no other media"
_FILES = "llmc reads the Hugging Face files, or GGUF"

# These change nothing here, for the reason given. The first have no value, and are taken with `--no-` too.
IDLE_SWITCHES = {
    "--enforce-eager --enable-flashinfer-autotune --disable-cascade-attn --disable-custom-all-reduce": _AHEAD,
    "--trust-remote-code": "llmc never runs a checkpoint's code",
    "--enable-auto-tool-choice": "tool calls are always parsed",
    "--enable-reasoning": "--reasoning-parser is enough",
    "--enable-lora --fully-sharded-loras": "--lora-modules or --allow-lora-updates is enough",
    "--enable-chunked-prefill --disable-chunked-mm-input": "prompts are always read in chunks",
    "--async-scheduling": "on a GPU, llmc overlaps steps wherever it can",
    "--enable-expert-parallel|-ep": "shards split every expert, and each replica has all of them",
    "--language-model-only --skip-mm-profiling": "a vision tower is loaded only if llmc can run it",
    "--enable-prompt-tokens-details --enable-request-id-headers": "replies always have those",
    "--disable-log-requests --enable-log-requests --disable-log-stats --disable-uvicorn-access-log": _LOG,
}
IDLE_OPTIONS = {
    "--compilation-config|-cc --optimization-level|-O --max-cudagraph-capture-size --cuda-graph-sizes": _AHEAD,
    "--attention-backend --attention-config|-ac --moe-backend --linear-backend --gdn-prefill-backend": _AHEAD,
    "--distributed-executor-backend": "llmc starts its own processes",
    "--api-server-count": "one process serves HTTP",
    "--block-size": "a page has 16 tokens",
    "--swap-space": "a preempted sequence is computed again",
    "--mamba-cache-mode --mamba-ssm-cache-dtype": "recurrent states are float32, and are always cached",
    "--max-cpu-loras": "every loaded adapter is on the device; see --max-loras",
    "--stream-interval": "streams are paced by the load",
    "--seed": "it does not make answers repeatable here. Give each request a seed",
    "--guided-decoding-backend": "structured output always uses llguidance",
    "--chat-template-content-format": "llmc finds that from the template",
    "--runner --task": "the checkpoint says whether it generates, embeds or reranks",
    "--tokenizer-mode --config-format": _FILES,
    "--limit-mm-per-prompt --mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb": _IMAGES,
    "--uvicorn-log-level --max-log-len": _LOG,
}

# `llmc serve` has these. A command with no use for one takes it with a note, so that a line can be reused.
SERVING = "--host --port --api-key --served-model-name --tool-call-parser --reasoning-parser --chat-template"
SERVING += " --default-chat-template-kwargs --served-model-alias --allow-origins --log-level --prefix-cache-mode"
SERVING += " --request-timeout --max-queued-requests --step-timeout"

# These ask for what llmc does not do, but for the values after the remedy.
REFUSED = {
    "--pipeline-parallel-size|-pp": ("It has no pipeline stages: use --tensor-parallel-size.", "1"),
    "--decode-context-parallel-size|-dcp": ("It splits the cache only by heads.", "1"),
    "--cpu-offload-gb": ("Weights stay on the device: use a smaller --quantization, or more shards.", "0"),
    "--kv-cache-memory-bytes --num-gpu-blocks-override": ("Give max_total_seq_length in --overrides.",),
    "--hf-overrides --rope-scaling --rope-theta --hf-config-path": ("Edit config.json in a copy of the checkpoint.",),
    "--tokenizer --tokenizer-revision": ("Put that tokenizer's files in a copy of the checkpoint.",),
    "--generation-config": ("The checkpoint's sampling defaults apply. A request can set its own.", "auto"),
    "--override-generation-config": ("Set those fields in each request.",),
    "--mm-processor-kwargs": ("Images are processed as the checkpoint says.",),
    "--scheduling-policy": ("Requests start in order of arrival.", "fcfs"),
    "--hf-token": ("Set HF_TOKEN instead.",),
    "--ssl-keyfile --ssl-certfile --root-path --middleware --uds": ("Put a proxy in front of the server.",),
    "--tool-parser-plugin --reasoning-parser-plugin --logits-processors": ("It loads no plugins.",),
    "--tool-server": ("Clients run the tools.",),
    "--kv-transfer-config": ("Each replica both reads prompts and decodes.",),
    "--nnodes --node-rank --data-parallel-address --data-parallel-size-local": (
        "Across hosts, use --hosts for shards, or a router in front of a server on each.",
    ),
}

DTYPES = {"auto": None, "half": "float16", "float": "float32"} | {
    one: one for one in ("float16", "bfloat16", "float32")
}
# Values of vLLM's --quantization that name how a checkpoint is stored, which llmc finds from its files.
STORED_FORMATS = frozenset(
    {"awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16", "compressed-tensors", "auto-round", "gguf"}
    | {"fp8", "modelopt", "modelopt_fp4", "mxfp4"}
)
SPECULATIVE_MODES = {"ngram": "ngram", "draft_model": "small_draft", "medusa": "medusa"}
