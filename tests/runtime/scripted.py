"""An engine for tests that need no compiled model: the real loop, scheduler and grammars, in a thread, on a script.

A request's seed selects its instructions in `ScriptedEngine.rigs`:

    script  token ids to generate, wherever the grammar and the request's bans allow them
    delay   seconds that each of its steps takes
    hold    its step lasts until the instructions are removed

Beyond its script the model picks among the allowed tokens at random, repeatably. All tokens have the same logprob.
A model that pools gives every text the same vector.
"""

import contextlib
import json
import math
import random
import socket
import struct
import threading
import time
from collections import deque

from llmc.config import ModelConfig
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.deploy.engine_config import EngineConfig
from llmc.runtime.engine.main import Link, Loaded, Loop
from llmc.runtime.grammar.grammar import Grammars
from llmc.runtime.messages.step import EngineLimits, SampledToken
from tests import tiny

VOCABULARY = tiny.SHAPE["vocab_size"]
LOGPROB = -math.log(VOCABULARY)
LIMITS = EngineLimits(pages=2048, max_num_sequence=8, prefill_chunk_size=256, context_window_size=4096, tile_slots=8)


def text_model(folder, conv_template=None):
    """The config, tokenizer and template of the tiny model, as `llmc gen_config` writes them. It has no weights."""
    from llmc.compiler.gen_config.config import gen_config

    tiny.save_tokenizer(folder / "checkpoint")
    config = tiny.SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "checkpoint/config.json").write_text(json.dumps(config))
    gen_config(str(folder / "checkpoint"), folder / "model", "q0f32", conv_template=conv_template)
    return folder / "model"


def deployment(folder):
    config, library = ModelConfig.load(folder), folder / "never-opened.so"
    return Deployment(
        name="tiny",
        folder=folder,
        library=library,
        config=config,
        gpus=(),
        engine_config=EngineConfig(),
        random_weights=True,
    )


class ScriptedModel:
    overlap_scheduling = False

    def __init__(self, limits, rigs, hidden_size=0):
        self.limits, self._rigs, self._hidden_size = limits, rigs, hidden_size
        self._prompt_lengths = {}  # by seed
        self._steps = deque()

    def submit(self, spans):
        if self.limits.pooled:
            return self._steps.append([struct.pack("f", 0.5) * self._hidden_size for span in spans if span.sample])
        samples, delay = [], 0
        for span in spans:
            seed = span.sampling.seed
            rig = self._rigs.get(seed, {})
            delay = max(delay, rig.get("delay", 0))
            while self._rigs.get(seed, {}).get("hold"):
                time.sleep(0.01)
            top = tuple((token, LOGPROB) for token in range(span.sampling.top_logprobs or 0))
            tokens = [*span.targets, self._sample(span, rig)] if span.sample else span.targets
            samples += [SampledToken(token, LOGPROB, top) for token in tokens]
        time.sleep(delay)
        self._steps.append(samples)

    def collect(self):
        return self._steps.popleft()

    def _sample(self, span, rig):
        banned = {token for token, amount in span.bias if amount == -math.inf}
        mask = -1 if span.mask is None else int.from_bytes(span.mask, "little")
        sampling, position = span.sampling, span.start + len(span.tokens)
        if script := rig.get("script"):
            generated = position - self._prompt_lengths.setdefault(sampling.seed, position)
            if 0 <= generated < len(script) and mask >> script[generated] & 1 and script[generated] not in banned:
                return script[generated]
        key = (position, sampling.seed, sampling.choice) if sampling.temperature else position
        choose = random.Random(repr(key))
        while (token := choose.randrange(VOCABULARY)) in banned or not mask >> token & 1:
            pass
        return token


class ScriptedEngine:
    """Stands in for an EngineProcess."""

    pid = 0
    worker_pids = None

    def __init__(self, max_num_sequence=8):
        self.rigs = {}
        self._limits = LIMITS._replace(max_num_sequence=max_num_sequence)
        self.restarted()

    def restarted(self):
        self.socket, theirs = socket.socketpair()
        self._thread = threading.Thread(target=self._run, args=[Link(theirs.detach())], daemon=True)
        self._thread.start()
        return self

    def kill(self, grace=0):
        """The loop ends when it finds its socket closed."""
        self.rigs.clear()
        self._thread.join(60)
        return "ended"

    def find_stopped(self):
        return None

    def ticks(self):
        return None

    def _run(self, link):
        with contextlib.suppress(EOFError), link._socket:
            ((_, description, prefix_cache),) = link.receive(None)
            loaded = Deployment.model_validate_json(description)
            limits = self._limits._replace(pooled=loaded.config.pooling is not None)
            model = ScriptedModel(limits, self.rigs, loaded.config.architecture.hidden_size)
            grammars = Grammars(loaded.folder / "tokenizer.json", loaded.config)
            link.send("ready", limits, [], "")
            Loop(link, Loaded(model, -1, grammars, "", [], lambda: None), prefix_cache).run()
