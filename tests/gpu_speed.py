"""The benchmarks at the end of `make gpu-check`. Each returns a few words for its table."""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
import tomllib
from unittest import SkipTest

import torch

import nanorl
from nanorl.engine import chunked_logits
from nanorl.pretrained import Pretrained
from nanorl.run import hardware
from nanorl.sampler import generate
from tests.support import QUICK, ROOT, random_model

QWEN_VOCAB = 151_936
QWEN_0_5B = {  # the shape of Qwen2.5-0.5B
    "model_type": "qwen2",
    "vocab_size": QWEN_VOCAB,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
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
SPEEDRUN_EOS = 356  # if one token in this many ends a completion of at most 512, the mean length is 272
WARM_UP = 2  # these steps compile kernels and record graphs, so they are not counted
FOR_A_SMALL_CARD = {"lora_rank": 8, "activation_checkpointing": True}
TRAIN = "import json, sys, nanorl; nanorl.train(nanorl.Config(**json.loads(sys.argv[1])))"


def is_real_card():
    """A simulated one gets toy sizes."""
    return not torch.cuda.get_device_name().startswith("simulated")


def recipe(name):
    """Its settings for a step. Its model, data and evaluation would need downloads."""
    table = tomllib.loads((ROOT / "nanorl" / "recipes" / f"{name}.toml").read_text(encoding="utf-8"))
    unused = ("model", "task", "steps", "eval-", "save-")
    return {key.replace("-", "_"): value for key, value in table.items() if not key.startswith(unused)}


def both_passes(forward, backward, logits):
    chosen = torch.full((len(logits),), logits.shape[1] - 1, device=logits.device)
    logp, entropy, log_z = forward(logits, chosen, 0.7)
    return logp, entropy, backward(logits, chosen, 0.7, entropy, log_z, logp.cos(), entropy.cos())


class Speed:
    def __init__(self, device, dtype, scratch):
        self.device, self.real, self.dtype, self.scratch = device, is_real_card(), dtype, scratch
        self.limit = LONGEST_RESPONSE if self.real else 3
        self.is_small = self.real and hardware.capacity(device) < 70e9
        # On a large card, one GPU's share of the gsm8k-llama-1b recipe.
        self.prompts = 1 if not self.real else 32 if self.is_small else 128

    def random_model(self, name, shape, eos_every):
        """It draws tokens nearly uniformly, and some of them are EOS tokens. So the lengths have a geometric tail."""
        if (self.scratch / name).exists():
            return self.scratch / name
        shape = shape if self.real else {"vocab_size": 2000}
        stop_ids = list(range(257, shape["vocab_size"], eos_every))
        return random_model(self.scratch / name, weight_std=0.02, **shape, eos_token_id=stop_ids)

    def llama(self):
        return self.random_model("large-llama", LLAMA_1B, MEAN_RESPONSE)

    def qwen(self):
        return self.random_model("large-qwen", QWEN_0_5B, SPEEDRUN_EOS)

    def make_models(self):
        """That is slow, so it is done beside the checks."""
        self.llama()
        self.qwen()

    def kernels(self):
        shape = (880, QWEN_VOCAB) if self.real else (2, 5000)  # a chunk
        logits = torch.randn(shape, device=self.device, dtype=self.dtype)
        repeats, eager = 20 if self.real else 1, (chunked_logits.softmax_forward, chunked_logits.softmax_backward)
        compiled = [torch.compile(twin, backend="inductor" if self.real else "aot_eager") for twin in eager]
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

    def speedrun(self):
        return self.median_step(self.qwen(), recipe("gsm8k-speedrun"), steps=7)

    def llama_step(self):
        return self.median_step(self.llama(), recipe("gsm8k-llama-1b") | {"prompts_per_step": self.prompts}, steps=3)

    def median_step(self, model, settings, steps):
        if not self.real:
            settings, steps = settings | {"prompts_per_step": 1, "group_size": 2, "mini_batches": 1}, 1
            settings["max_new_tokens"] = self.limit
        rows, with_logs = self.timed_steps(model, settings | (FOR_A_SMALL_CARD if self.is_small else {}), steps)
        names = [name for name in rows[0] if name.startswith(("time/", "speed/")) or name == "length"]
        figures = [f"{name} {statistics.median(row[name] for row in rows):,.2f}" for name in names]
        seconds = [row["time/step"] for row in rows]
        spread = f"{steps} steps of {min(seconds):.2f} to {max(seconds):.2f} s, or {with_logs:.2f} s with logging"
        title = f"{settings['prompts_per_step']} prompts{', with LoRA' * self.is_small}, {spread}. The medians:"
        return "\n    ".join([title, *figures])

    def timed_steps(self, model, settings, steps):
        """The metrics of a real run, and the mean seconds from one step's log to the next.

        The run has its own process, so that the peak memory is its own. It is ended before it saves anything.
        """
        out, log = model.with_name(f"{model.name}-run"), model.with_name(f"{model.name}.log")
        data = [{"prompt": f"{row:0{PROMPT}}"} for row in range(500)]
        settings = settings | {"model": str(model), "data": data, "reward": QUICK["reward"], "out": str(out)}
        settings |= {"device": self.device.type, "dtype": str(self.dtype).removeprefix("torch."), "quiet": True}
        settings |= {"steps": 1000, "eval_problems": 1, "eval_every": 0, "save_every": 0}
        command, rows, logged_at = [sys.executable, "-c", TRAIN, json.dumps(settings)], [], {}
        with log.open("w") as said, subprocess.Popen(command, cwd=ROOT, stdout=said, stderr=said) as process:
            try:
                while len(rows) <= steps and process.poll() is None:
                    time.sleep(0.02)
                    if (out / "metrics.jsonl").exists():
                        rows = [row for row in nanorl.read_metrics(out) if row["step"] >= WARM_UP]
                        logged_at |= {row["step"]: time.perf_counter() for row in rows if row["step"] not in logged_at}
            finally:
                process.kill()
        assert len(rows) > steps and "not usable here" not in log.read_text(), log.read_text()
        return rows[1 : 1 + steps], (logged_at[WARM_UP + steps] - logged_at[WARM_UP]) / steps

    def sampling(self):
        """A quarter of the Llama step's prompts, since the peer keeps every row until the longest ends."""
        if not importlib.util.find_spec("transformers"):
            raise SkipTest("transformers is not installed")
        from transformers import AutoModelForCausalLM

        source = Pretrained(self.llama())
        net, stop_ids = source.load(self.dtype, self.device), source.tokenizer.stop_ids
        peer = AutoModelForCausalLM.from_pretrained(self.llama(), dtype=self.dtype).to(self.device)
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
