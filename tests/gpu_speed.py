"""The benchmarks at the end of `make gpu-check`. Each returns a few words for its table."""

import functools
import importlib.util
import json
import statistics
import sys
import time
from unittest import SkipTest

import torch

from nanorl.engine import chunked_logits
from nanorl.pretrained import Pretrained
from nanorl.run import hardware
from nanorl.sampler import generate
from nanorl.storage import run_folder
from tests.support import QUICK, flags, random_model, run, write_rows

QWEN_VOCAB = 151_936
LLAMA_1B = {  # the shape of Llama-3.2-1B
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
PROMPT, MEAN_RESPONSE, LONGEST_RESPONSE, GROUP = 107, 183, 1024, 5  # as in verl's public run
# The step takes the first of these that fits the card, by --dry-run's estimate.
WAYS_TO_FIT = [{}, {"lora_rank": 8}, {"lora_rank": 8, "activation_checkpointing": True, "sampler_rows": 32}]


def both_passes(forward, backward, logits):
    chosen = torch.full((len(logits),), logits.shape[1] - 1, device=logits.device)
    logp, entropy, log_z = forward(logits, chosen, 0.7)
    return logp, entropy, backward(logits, chosen, 0.7, entropy, log_z, logp.cos(), entropy.cos())


class Speed:
    def __init__(self, device, dtype, scratch):
        self.device, self.gpu, self.dtype, self.scratch = device, device.type == "cuda", dtype, scratch
        self.limit = LONGEST_RESPONSE if self.gpu else 3
        # On a large card, one GPU's share of the gsm8k-llama-1b recipe.
        self.prompts = 1 if not self.gpu else 128 if hardware.capacity(device) > 70e9 else 32

    @functools.cached_property
    def model(self):
        """It draws tokens nearly uniformly, and one in 183 is an EOS token. So the lengths have a geometric tail."""
        shape = LLAMA_1B if self.gpu else {"vocab_size": 2000}
        stop_ids = list(range(257, shape["vocab_size"], MEAN_RESPONSE))
        return random_model(self.scratch / "large", weight_std=0.02, **shape, eos_token_id=stop_ids)

    def kernels(self):
        shape = (880, QWEN_VOCAB) if self.gpu else (2, 5000)  # a chunk
        logits = torch.randn(shape, device=self.device, dtype=self.dtype)
        repeats, eager = 20 if self.gpu else 1, (chunked_logits.softmax_forward, chunked_logits.softmax_backward)
        compiled = [torch.compile(twin, backend="inductor" if self.gpu else "aot_eager") for twin in eager]
        ways = {"Triton": chunked_logits.fused_or(*eager, self.device), "eager": eager, "compiled": compiled}
        assert ways["Triton"] != eager

        def rate(passes):
            began = time.perf_counter()
            for _ in range(repeats):
                result = both_passes(*passes, logits)
            result[2][0, 0].item()  # waits for the device
            # The least that must move: the logits are read twice, and their gradient is written.
            return 3 * logits.nbytes * repeats / (time.perf_counter() - began) / 1e9

        rates = zip(*[[rate(passes) for passes in ways.values()] for _ in range(8)][1:], strict=True)
        return "GB/s: " + ", ".join(f"{n} {statistics.median(r):.4g}" for n, r in zip(ways, rates, strict=True))

    def step(self):
        """The third step of a run. That has a process of its own, so that the peak memory is its own."""
        data = write_rows(self.scratch / "rows.jsonl", [{"prompt": f"{row:0{PROMPT}}"} for row in range(500)])
        settings = QUICK | {"model": self.model, "data": data, "out": self.scratch / "speed", "save_every": 0}
        settings |= {"device": self.device.type, "dtype": str(self.dtype).removeprefix("torch."), "eval_problems": 1}
        settings |= {"prompts_per_step": self.prompts, "group_size": GROUP, "max_new_tokens": self.limit}
        settings |= {"lr": 1e-6, "kl_coef": 0.001, "mini_batches": min(4, self.prompts)}
        for changes in WAYS_TO_FIT:
            command = [sys.executable, "train.py", *flags(**settings, **changes)]
            estimate = run(*command, "--dry-run").stdout
            if "will not fit" not in estimate:
                break
        else:
            raise SkipTest("it does not fit this machine, even with LoRA")
        warned = run(*command, timeout=1800).stderr
        assert "not usable here" not in warned, warned
        last = list(run_folder.read_log(settings["out"] / "metrics.jsonl"))[-1]
        shown = [name for name in last if name.startswith(("speed/", "time/")) or name == "length"]
        figures = {name: round(last[name], 2) for name in shown}
        words = [f"{self.prompts} prompts", *flags(**changes), json.dumps(figures)]
        needed = estimate.partition("about ")[2].partition(" of")[0]
        return f"{' '.join(words)}; estimated {needed}; on an H100 the goal is 13,000 tokens/s and an MFU of 0.35"

    def sampling(self):
        """A quarter of the step's prompts, since the peer keeps every row until the longest ends."""
        if not importlib.util.find_spec("transformers"):
            raise SkipTest("transformers is not installed")
        from transformers import AutoModelForCausalLM

        source = Pretrained(self.model)
        net, stop_ids = source.load(self.dtype, self.device), source.tokenizer.stop_ids
        peer = AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype).to(self.device)
        prompts = torch.randint(256, (max(1, self.prompts // 4), PROMPT), device=self.device)

        def ours(limit):
            settings = {"max_new_tokens": limit, "stop_ids": stop_ids, "samples": GROUP}
            return sum(len(e.completion) for e in generate(net, prompts.tolist(), range(len(prompts)), **settings))

        def theirs(limit):
            ends = {"max_new_tokens": limit, "eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
            choice = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
            tokens = peer.generate(prompts, attention_mask=torch.ones_like(prompts), **ends, **choice)[:, PROMPT:]
            is_stop = torch.isin(tokens, tokens.new_tensor(stop_ids))
            return int((is_stop.cumsum(1) == is_stop).sum())  # up to the first EOS token, and with it

        ours(self.limit)  # this records the CUDA graphs, which a run does once
        theirs(2)
        rates = []
        for side in (ours, theirs):
            began = time.perf_counter()
            rates.append(side(self.limit) / (time.perf_counter() - began))
        return f"{rates[0]:,.0f} tokens/s against {rates[1]:,.0f} for generate: {rates[0] / rates[1]:.2f} times"
