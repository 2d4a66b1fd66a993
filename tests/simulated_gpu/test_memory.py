"""The memory estimate against the bytes that a simulated card counts. A real allocator's gaps are not among them."""

from contextlib import contextmanager

import pytest

import nanorl
from nanorl.engine import paged_cache
from nanorl.run import memory
from tests.simulated_gpu import simulated_card
from tests.support import QUICK, random_model, write_rows

pytestmark = pytest.mark.simulated_gpu
SHAPE = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1}
PREFILL_TOKENS = 512  # scaled down, like the rest


class Verbose:
    """A long reply, and then short ones until the length limit. Reading each of those copies all the earlier keys."""

    def reset(self, seed):
        self.replies = iter(["x" * 900])
        return "Go:", {}

    def step(self, action):
        return next(self.replies, "Go on."), len(action) % 2, False, False, {}


def estimated_and_counted(name, monkeypatch, **settings):
    """Bytes for each phase of a run. The CUDA context is in neither figure."""
    for module in (paged_cache, memory):
        monkeypatch.setattr(module, "PREFILL_TOKENS", PREFILL_TOKENS)
    allocated, peaks = paged_cache.allocated, {"sampling": 0, "updating": 0}

    @contextmanager
    def as_a_phase(model, least, most, rows):
        """A cache may take any memory that is free. It needs only one row's pages, and only those count."""
        peaks["updating"], card.peak = max(peaks["updating"], card.peak), 0
        with allocated(model, least, most, rows) as cache:
            spare = (len(cache.free) - least) * cache.memory[:, :, 0].nbytes
            yield cache
        peaks["sampling"], card.peak = max(peaks["sampling"], card.peak - spare), 0

    monkeypatch.setattr(paged_cache, "allocated", as_a_phase)
    config = nanorl.Config(**{"steps": 2, "eval_problems": 1, "eval_samples": 1, "quiet": True} | settings)
    with simulated_card(name) as card, nanorl.Run(config) as run:
        for _ in run.steps():
            batch = run.source.collect(run.trainer.sampling_model())
            updates = run.trainer.step(batch)
            run.log(batch, updates)
        peaks["updating"] = max(peaks["updating"], card.peak)
        assert int((batch.length - batch.prompt_length).max()) == config.max_new_tokens  # the estimate's case
    estimate = run._plan.estimate
    held = sum(estimate.held.values()) - estimate.held["Python and torch"]
    sizes = {
        phase: (held + next(size for title, size in estimate.phases.items() if phase in title), peak)
        for phase, peak in peaks.items()
    }
    for phase, (estimated, counted) in sizes.items():
        print(f"{card.name}, {phase}: estimated {estimated / 1e6:.1f} MB, counted {counted / 1e6:.1f} MB")
    return sizes


def test_a_long_environment_on_a_t4(tmp_path, monkeypatch):
    model = random_model(tmp_path / "model", **SHAPE, head_dim=32, max_position_embeddings=4096)
    sizes = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 1000, "micro_batch_tokens": 2048}
    settings = {"model": model, "out": tmp_path / "run", "env": Verbose, "dtype": "float16", "max_turns": 99}
    for estimated, counted in estimated_and_counted("T4", monkeypatch, **settings, **sizes).values():
        assert counted < estimated


def test_the_tool_math_recipe_scaled_down(tmp_path, monkeypatch):
    """As in the real one, most rows are far shorter than the longest, and the padded batch is a large part."""
    model = random_model(tmp_path / "model", **SHAPE, max_position_embeddings=4096, eos_token_id=[256, 255, 254, 253])
    data = write_rows(tmp_path / "sums.jsonl", [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(9)])
    sizes = {"prompts_per_step": 8, "group_size": 16, "max_new_tokens": 160, "micro_batch_tokens": 2048}
    files = {"model": model, "out": tmp_path / "run", "data": data, "eval_data": data}
    settings = {"recipe": "tool-math", "reward": QUICK["reward"], "tools": "calculator", "dtype": "bfloat16"}
    settings |= {"tool_format": "inline"}
    for estimated, counted in estimated_and_counted("H100", monkeypatch, **files, **settings, **sizes).values():
        assert counted < estimated
