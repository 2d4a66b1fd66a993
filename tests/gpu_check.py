"""Everything that needs a GPU, as one table: `make gpu-check`. It needs no network, no pytest and no install.

`pytest -m simulated_gpu` runs most of these checks without a GPU, at toy sizes: see tests/simulated_gpu/.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from unittest import SkipTest, mock

import torch

import nanorl
from nanorl.engine import (
    attention,
    chunked_logits,
    decode_attention,
    decoder,
    fused_layers,
    graphs,
    paged_cache,
    self_check,
)
from nanorl.logprobs import token_logprobs
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Rollouts
from nanorl.run import hardware
from nanorl.sampler import generate
from tests import families, gpu_families
from tests.gpu_speed import QWEN_VOCAB, Speed, both_passes, is_real_card
from tests.support import (
    CPU,
    QUICK,
    RL_ALGORITHMS,
    ROOT,
    fitting,
    flags,
    metrics,
    random_model,
    resume,
    run,
    torchrun,
    train,
)

# Small, but with heads of 64 like a real model's, and wide enough to take every fast path.
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "weight_std": 0.05}
KINDS = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 128}, "gpt_neox": {"num_key_value_heads": None}}
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}  # of a log-prob, and of the gradient
TWINS = (chunked_logits.softmax_forward, chunked_logits.softmax_backward)
MOST_WORKERS = 6  # each takes about 1 GB of the card


class Checks:
    """Each method raises, or returns a few words for the table."""

    def __init__(self, scratch):
        self.real, self.scratch = is_real_card(), scratch
        self.models = {kind: random_model(scratch / kind, model_type=kind, **SMALL, **KINDS[kind]) for kind in KINDS}
        self.device = hardware.choose_device("cuda", Pretrained(self.models["llama"]).arch)
        self.dtypes = [torch.float32, torch.float16]
        if hardware.fast_at_bf16(self.device):  # a T4 has no bf16
            self.dtypes.append(torch.bfloat16)
        self.half = self.dtypes[-1]
        self.sizes = {"max_new_tokens": 70, "samples": 20} if self.real else {"max_new_tokens": 20, "samples": 3}
        self.speed = Speed(self.device, self.half, scratch)

    def all(self):
        """The slowest come first, so that the others run beside them."""
        partial = functools.partial
        yield "the default run learns", self.default_run
        yield "FSDP, every device", partial(self.sharded, "plain", offload=False)
        yield "FSDP, offloaded", partial(self.sharded, "offloaded", offload=True)
        yield "FSDP, offloaded, with LoRA", partial(self.sharded, "lora", offload=True, lora_rank=2)
        yield "float32 products in TF32", self.tf32
        for dtype in self.dtypes:
            yield f"the fast paths are taken, {dtype}", partial(self.fast_paths, dtype)
            yield f"log-softmax kernels, {dtype}", partial(self.kernels, dtype, rows=5)
            yield f"drawing kernels, {dtype}", partial(self.drawing, dtype)
        yield "log-softmax kernels, 64-bit offsets", self.offsets
        for kind in KINDS:
            for dtype in self.dtypes:
                yield f"parity with the CPU, {kind}, {dtype}", partial(self.parity, kind, dtype)
        for kind in families.CONFIGS:
            yield f"family, {kind}", partial(self.family, kind)
        yield "CUDA graphs against eager decoding", self.graphs
        yield "two threads that sample from one model", self.threads
        yield "CUDA graphs share no memory between models", self.freed_graphs
        yield "CUDA graphs that cannot be recorded", self.failed_graphs
        yield "CUDA graphs with LoRA, across updates", self.lora_graphs
        yield "sampling with a full cache", self.full_cache
        for algo in (*RL_ALGORITHMS, "sft", "rejection"):
            yield f"training in {self.half}, {algo}", partial(self.training, algo, algo=algo)
        yield "training in float16", partial(self.training, "float16", algo="ppo", dtype="float16")
        yield "training with LoRA", partial(self.training, "adapters", algo="ppo", lora_rank=2)
        yield "training in an environment", self.environment
        yield "training on pairs, with DPO", partial(self.on_pairs, "dpo")
        yield "training a reward model, and PPO against it", self.rlhf
        yield "training by distillation", self.distillation
        yield "loading and sampling from Python", self.from_python

    def benchmarks(self):
        speed = self.speed
        yield "speed of the log-softmax kernels", speed.kernels
        yield "speed of sampling, against transformers", speed.sampling
        yield "speed of a step of Llama-3.2-1B's shape", speed.llama_step
        yield "speed of a step of the speedrun", speed.speedrun

    def fast_paths(self, dtype):
        """Each has compared itself with plain PyTorch."""
        arch = Pretrained(self.models["llama"]).arch
        assert chunked_logits.fused_or(*TWINS, self.device) != TWINS
        assert decode_attention.kernel_works(arch, self.device, dtype) and decoder.draw_kernel_works(self.device, dtype)
        assert fused_layers.applies_to(arch) and fused_layers.operations(self.device, dtype) is not fused_layers.TWINS
        assert dtype == torch.float32 or fused_layers.adds_in_float32(self.device, dtype)
        has_flash = attention.flash_works(self.device, dtype, arch.head_dim)
        return f"Triton {sys.modules['triton'].__version__}, and " + ("FlashAttention" if has_flash else "bundles")

    def kernels(self, dtype, rows):
        fused = chunked_logits.fused_or(*TWINS, self.device)
        assert fused != TWINS
        logits = torch.randn(rows, QWEN_VOCAB if self.real else 5000, device=self.device, dtype=dtype).mul_(3)
        logits[-2, :4096] = -torch.inf
        ours, twin = [x[-5:] for x in both_passes(*fused, logits)], both_passes(*TWINS, logits[-5:])
        torch.testing.assert_close(ours, list(twin), atol=2e-4, rtol=1e-4 if dtype == torch.float32 else 1e-2)
        return f"{rows:,} x {logits.shape[1]:,}"

    def family(self, kind):
        self.needs_a_real_card()  # tests/simulated_gpu/test_families.py runs the cheaper parts
        return gpu_families.whole(self.scratch, kind, self.device, self.half)

    def offsets(self):
        self.needs_a_real_card()
        return self.kernels(self.half, rows=14_200)

    def drawing(self, dtype):
        """Each uniform number must lie between its token's edges, which are computed in float64."""
        rows, vocab = (500, QWEN_VOCAB) if self.real else (3, 5000)
        logits = torch.randn(rows, vocab, device=self.device, dtype=dtype).mul_(3)
        logits[:, :4100] = logits[:, -9:] = -torch.inf
        uniform = torch.linspace(-0.1, 1.1, rows, device=self.device).clamp(1e-30, 1)  # rounding matters at the ends
        tokens, logp, entropy = decoder.draw_in_triton(logits, uniform, 0.7)
        exact = torch.distributions.Categorical(logits=logits.double() / 0.7)
        expected = (exact.log_prob(tokens).float(), exact.entropy().float())
        torch.testing.assert_close((logp, entropy), expected, atol=1e-4, rtol=0)
        edge = exact.probs.cumsum(-1).gather(-1, tokens[:, None])[:, 0]
        assert logp.isfinite().all() and (uniform < edge + 1e-5).all() and (uniform > edge - logp.exp() - 1e-5).all()
        return f"{rows:,} x {vocab:,}"

    def sample(self, net, **settings):
        """Prompts within one page of the cache and beyond it, and completions of many lengths."""
        prompts = [[5], [9, 8, 7, 6], list(range(1, 200 if self.real else 40))]
        return generate(net, prompts, range(3), **{"stop_ids": range(0, 257, 32)} | self.sizes | settings)

    def parity(self, kind, dtype):
        source = Pretrained(self.models[kind])
        net = source.load(dtype, self.device)
        episodes = self.sample(net)
        logp, gradient = logp_and_gradient(net, episodes, self.device)
        exact_logp, exact_gradient = logp_and_gradient(source.load(), episodes, CPU)
        gap = max(float((x - exact_logp).abs().max()) for x in (logp, Rollouts.of(episodes, CPU).sampler_logp))
        error = float((gradient - exact_gradient).norm() / exact_gradient.norm())
        assert gap < TOLERANCE[dtype] and error < TOLERANCE[dtype], (gap, error)
        return f"log-probs within {gap:.0e}, and the gradient within {error:.0e} of its length"

    def graphs(self):
        """A recording must still be right when the weights have changed and the cache lies somewhere else."""
        net, eager_net = self.recorded_model(), self.recorded_model()
        rows = 50 if self.real else 7  # fewer than there are
        with mock.patch.object(graphs, "record", return_value=None):
            self.sample(eager_net, max_rows=rows)
            eager_net.norm.weight.detach().mul_(1.5)
            eager = self.sample(eager_net, max_rows=rows)
        with mock.patch.object(decode_attention, "addresses_of", wraps=decode_attention.addresses_of) as spy:
            self.sample(net, max_rows=rows)
        with torch.inference_mode():  # the spy keeps the first cache alive, so the second must lie elsewhere
            spy.call_args.args[0].fill_(torch.nan)
        assert any(graphs.recordings_of(net).replays.values())
        net.norm.weight.detach().mul_(1.5)
        return same_rows(self.sample(net, max_rows=rows), eager)

    def recorded_model(self):
        return Pretrained(self.models["llama"]).load(device=self.device)

    def threads(self):
        """As when a tool asks a judge. The threads start before any graph is recorded."""
        net, length = self.recorded_model(), 200 if self.real else 16

        def episodes(seed):
            return generate(net, [[seed + 1] * 5], [seed], max_new_tokens=length, stop_ids=(), samples=8)

        with ThreadPoolExecutor(2) as threads:
            together = [episode for each in threads.map(episodes, range(8)) for episode in each]
        return same_rows(together, [episode for seed in range(8) for episode in episodes(seed)])

    def freed_graphs(self):
        """If anything of the first model's pool outlives it, the second model's graphs may be using that."""
        first, second = self.recorded_model(), self.recorded_model()
        expected = self.sample(first)
        self.sample(second)
        pool = graphs.recordings_of(first).pool
        assert pool in {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
        del first
        torch.cuda.empty_cache()
        assert pool not in {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
        return same_rows(self.sample(second), expected)

    def failed_graphs(self):
        net, expected = self.recorded_model(), self.sample(self.recorded_model())
        net.norm.register_forward_hook(lambda layer, inputs, y: y * bool(y.any()))  # a graph cannot wait for a value
        with mock.patch.object(self_check, "failed", set()):
            eager = self.sample(net)
            assert self_check.failed == {"CUDA graphs"}
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        torch.rand(2**26 if self.real else 2**10, device=self.device)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= reserved
        return f"{same_rows(eager, expected)}, and torch still works"

    def lora_graphs(self):
        policy = nanorl.load(self.models["llama"], device="cuda")
        learner = policy.learner(lr=1e-3, lora=nanorl.LoRA(2))
        before = self.sample(learner.unsharded(), stop_ids=())
        loss = token_logprobs(learner.model, Rollouts.of(before, self.device))[0].sum()
        learner.backward(loss)
        learner.step(loss)
        with mock.patch.object(graphs, "record", side_effect=AssertionError("a graph was recorded again")):
            after = self.sample(learner.unsharded(), stop_ids=())
        batch = Rollouts.of(after, self.device)
        torch.testing.assert_close(token_logprobs(learner.model, batch)[0], batch.sampler_logp, atol=1e-3, rtol=0)
        assert [e.completion for e in after] != [e.completion for e in before]
        return "recorded once, and they follow the adapters"

    def full_cache(self):
        net, allocated = Pretrained(self.models["llama"]).load(device=self.device), paged_cache.allocated

        def for_one_row(model, least, most, rows):
            return allocated(model, least, 0, rows)

        with (
            mock.patch.object(paged_cache, "allocated", for_one_row),
            mock.patch("nanorl.engine.scheduler._SPARE_PAGES", 0),
        ):
            cramped = self.sample(net)
        return same_rows(cramped, self.sample(net))

    def settings(self, **changes):
        short = {} if self.real else {"max_new_tokens": 3, "prompts_per_step": 2, "eval_problems": 1}
        return fitting(
            QUICK | {"model": self.models["llama"], "device": self.device.type, "kl_coef": 0.1} | short, changes
        )

    def training(self, name, **changes):
        out = self.scratch / f"training-{name}"
        usual = {"dtype": str(self.half).removeprefix("torch."), "entropy_coef": 0.01, "max_new_tokens": 4, "lr": 1e-5}
        train(out=out, **self.settings(steps=1, **usual | changes))
        rows = {"data": changes["data"]} if "data" in changes else {}  # a run does not save rows from Python
        last = metrics(resume(out, steps=2, **rows))[-1]
        assert last["grad_norm"] > 0 and last.get("gap/max", 0) < 0.2, last
        return "saved and resumed"

    def environment(self):
        game = f"{ROOT / 'tests' / 'games.py'}:Parity"
        return self.training("game", env=game, max_new_tokens=60 if self.real else 20)

    def on_pairs(self, algo):
        pairs = [{"prompt": f"{number}=", "chosen": "aei", "rejected": "bcd"} for number in range(20)]
        unused = {"kl_coef": 0.0, "entropy_coef": 0.0, "reward": ()}
        return self.training(algo, algo=algo, data=pairs, max_new_tokens=8, **unused)

    def rlhf(self):
        self.on_pairs("reward")
        judge = self.scratch / "training-reward"
        return self.training("rlhf", algo="ppo", reward=judge, critic=judge, max_new_tokens=12)

    def distillation(self):
        return self.training("distill", algo="distill", teacher=self.models["qwen2"], reward=(), kl_coef=0.0)

    def tf32(self):
        """In a process of its own, because this one has switched TF32 off."""
        if not hardware.fast_at_bf16(self.device):
            raise SkipTest("only a card with bf16 has it")
        out = self.scratch / "tf32"
        with mock.patch.dict(os.environ):
            del os.environ["NVIDIA_TF32_OVERRIDE"]
            said = run(sys.executable, "train.py", *flags(**self.settings(out=out, lr=1e-5)))
        assert "run in TF32" in said.stderr, said
        gap = metrics(out)[-1]["gap/max"]
        assert gap < TOLERANCE[torch.float16], gap  # both keep 11 bits
        return f"the sampler's log-probs are within {gap:.0e} of the trainer's"

    def from_python(self):
        prompts, settings = ["47+38=", "a"], {"temperature": 0, "max_new_tokens": 3}
        policy = nanorl.load(self.models["llama"], device=self.device.type)
        expected = nanorl.load(self.models["llama"], device="cpu").generate(prompts, **settings)
        assert policy.device == self.device and policy.generate(prompts, **settings) == expected
        return "the same greedy text as on the CPU"

    def needs_a_real_card(self):
        if not self.real:
            raise SkipTest("it needs a real card")

    def default_run(self):
        self.needs_a_real_card()
        out = self.scratch / "default"
        said = run(sys.executable, "train.py", "--algo", "grpo", "--out", out, timeout=900)
        assert "not usable here" not in said.stderr and "1 x cuda" in said.stdout, said
        first, *_, last = (row.get("eval/accuracy") for row in metrics(out))
        assert last >= first + 0.4, (first, last)
        return f"held-out accuracy from {first:.1%} to {last:.1%}"

    def sharded(self, name, offload, lora_rank=0):
        self.needs_a_real_card()
        ranks = min(torch.cuda.device_count(), 8)
        settings = self.settings(algo="ppo", steps=2, adam_eps=1e-5, lr=1e-5, lora_rank=lora_rank)
        alone = metrics(train(out=self.scratch / f"{name}-alone", **settings))
        memory = dict.fromkeys(["offload_optimizer", "offload_reference", "activation_checkpointing"], offload)
        warned = run(*torchrun(ranks), "train.py", *flags(**settings, **memory, out=self.scratch / name)).stderr
        assert "not usable here" not in warned, warned
        for ours, expected in zip(metrics(self.scratch / name)[1:], alone[1:], strict=True):
            torch.testing.assert_close(ours["grad_norm"], expected["grad_norm"], rtol=1e-2, atol=0)
        return f"{ranks} rank(s)" + (", so nothing was sharded" if ranks == 1 and not offload else "")


def logp_and_gradient(net, episodes, device):
    logp, entropy = token_logprobs(net.requires_grad_(), Rollouts.of(episodes, device))
    gradients = torch.autograd.grad((logp + entropy).sum(), list(net.parameters()))
    return logp.detach().cpu(), torch.cat([each.flatten() for each in gradients]).float().cpu()


def same_rows(ours, expected):
    same = sum(a.completion == b.completion for a, b in zip(ours, expected, strict=True))
    assert same >= 0.95 * len(ours), same  # rounding may tip a token, and the rest of its row
    return f"{same} of {len(ours)} rows have the same tokens"


def outcome(title, check):
    """A row of the table, and the details of a failure. A fast path that falls back is a failure."""
    said, failed_before, began, details = io.StringIO(), set(self_check.failed), time.perf_counter(), ""
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            verdict, words = "ok", check()
        assert self_check.failed == failed_before, f"fell back: {self_check.failed - failed_before}"
        torch.cuda.empty_cache()
    except SkipTest as reason:
        verdict, words = "skipped", str(reason)
    except Exception as error:
        verdict, words = "FAILED", type(error).__name__
        details = f"\n{said.getvalue()[-2000:]}{traceback.format_exc()}"
    return f"{title:48}{verdict:8}{time.perf_counter() - began:4.0f} s  {words}", details


def outcome_in_a_worker(title):
    threads = 2 if is_real_card() else 1
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    chunked_logits.CHUNK_LOGITS = 0  # so that small models use the kernels too
    with tempfile.TemporaryDirectory() as scratch:
        return outcome(title, dict(Checks(Path(scratch)).all())[title])


def outcomes(checks, only):
    """The checks mostly wait for Python, so several run at once. Then each benchmark has the machine to itself."""
    count = max(1, min(MOST_WORKERS, os.cpu_count() // 2))
    titles = [title for title, _ in checks.all() if only in title]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as workers:
        running = [workers.submit(outcome_in_a_worker, title) for title in titles]
        if not only:
            workers.submit(checks.speed.make_models)
        for done in as_completed(running):
            yield done.result()
    for title, benchmark in checks.benchmarks():
        if only in title:
            yield outcome(title, benchmark if checks.real else functools.partial(without_figures, benchmark))


def without_figures(benchmark):
    benchmark()
    return "it runs, but a simulated card has no speed to report"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the checks whose titles hold this text")
    given = parser.parse_args()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # float32 runs are compared closely, and TF32 would round them
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here, so there is nothing to check.")
    name, device = torch.cuda.get_device_name(), torch.device("cuda")
    print(f"{name}, torch {torch.__version__}, bf16 {'is' if hardware.fast_at_bf16(device) else 'is not'} native")
    any_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for row, details in outcomes(Checks(Path(scratch)), given.only):
            print(row + details, flush=True)
            any_failed |= bool(details)
    sys.exit("Some checks FAILED." if any_failed else 0)


if __name__ == "__main__":
    main()
