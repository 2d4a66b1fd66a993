"""The steps of a run: collect, learn, evaluate, log and save, until the end or until something stops it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanorl.engine import parallel
from nanorl.loop import Update
from nanorl.pretrained import Pretrained
from nanorl.report import loggers, metrics, samples
from nanorl.report.learning_rules import AGAINST_TIES
from nanorl.rollouts import Rollouts
from nanorl.run import hardware, held_out, models
from nanorl.run.algorithms import own_parts
from nanorl.run.display import Display
from nanorl.run.inputs import Inputs
from nanorl.run.saving import ResumableRun, State, diverged
from nanorl.storage import run_folder
from nanorl.support import guest, signals
from nanorl.support.console import TrainingStopped, say, warn
from nanorl.support.user_code import name_of

PATIENCE = 5  # steps in a row without an update, after which the run stops


def lr_factor(step: int, steps: int, warmup: int, decay: str, spent: float = 0.0) -> float:
    """For step = 0 ... steps - 1: a ramp up to 1, then a decay that would reach 0 one step after the last.

    `spent` is the share of the token budget that is gone. The decay follows whichever ends the run sooner.
    """
    if step < warmup:
        return (step + 1) / warmup
    done = max((step - warmup) / (steps - warmup), spent)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]


class Run(ResumableRun):
    def __init__(self, inputs: Inputs, start: Pretrained, out: Path, checkpoint: Path | None = None) -> None:
        self.start = start
        self.start_fingerprint = start.fingerprint()
        super().__init__(inputs, models.make_trainer(inputs, start), out, checkpoint)
        self.display = Display(self.config, self.state.step, out)

    def to_the_end(self) -> None:
        wanted_loggers = self.config.logger if parallel.rank() == 0 else ()
        next_to_log = self.state.step if self.state.unlogged else self.state.step + 1
        copies = loggers.opened(wanted_loggers, self.out, next_to_log)
        deferred_signals = signals.deferred(last_resort=self._save_and_end_process)
        with self.display.bar, copies as self._copy_to_loggers, deferred_signals, self._saving_on_a_stop():
            is_last = self._at_the_end()
            self._finish_step(is_last)
            while not is_last:
                parallel.gather(signals.stop_if_asked)
                nothing_left_to_learn = self._take_step()
                is_last = nothing_left_to_learn or self._at_the_end()
                self._finish_step(is_last)
            self._save()
        if self.config.lora_rank:  # the export reads the base model again
            parallel.on_first_rank(self._check_same_base)
        models.export(self.inputs, self.trainer.policy, self.start, self.out)
        parallel.on_first_rank(lambda: run_folder.add_to_config(self.out, model_step=self.state.step))
        parallel.on_first_rank(self._draw)
        self.display.finish(self.out_as_given, self._best().get("step"))

    def _check_same_base(self) -> None:
        if self.start.fingerprint() != self.start_fingerprint:
            raise TrainingStopped(
                f"{self.start.folder} has changed during this run, so the adapters cannot be merged into it. "
                "They are saved in the checkpoint. Put that model back, then go on with --resume."
            )

    def _take_step(self) -> bool:
        """Returns whether there is nothing left to learn."""
        config, state = self.config, self.state
        began = time.perf_counter()
        self.trainer.clock.seconds.clear()
        factor = lr_factor(state.step, config.steps, config.warmup_steps, config.lr_decay, self._budget_spent())
        for learner in self.learners.values():
            learner.lr = learner.peak_lr * factor

        batch = self._collect()
        self.before_step.remember()
        epochs = self.trainer.step(batch)

        row = self._metrics(epochs, began)
        tokenizer = self.inputs.collector.tokenizer
        lines = samples.of_training(self.source.attempts, epochs, self.trainer, tokenizer, config.save_all_rollouts)
        stuck = self.before_step.unchanged_learners() if epochs else []  # no update of theirs was finite
        idle_steps = state.idle_steps + 1 if stuck or not epochs else 0
        sampled_tokens = row.get("tokens/sampled_total", 0)
        self.state = State(row["step"], self.source.cursor, sampled_tokens, idle_steps % PATIENCE, (row, lines))
        self.display.step(row, self.source.attempts)
        self._warn_of_skipped_critic_updates(epochs)
        if idle_steps == PATIENCE:
            self._stop_for_lack_of_updates(stuck)
        return idle_steps == PATIENCE

    def _collect(self) -> Rollouts:
        policy = self.trainer.policy.model
        if self._samples:
            with self.trainer.clock("sample"):
                policy = self.trainer.policy.unsharded()
        with self._sampling():
            return self.source.collect(policy)

    def _warn_of_skipped_critic_updates(self, epochs: list[list[Update]]) -> None:
        updates = [update for epoch in epochs for update in epoch]
        skipped = [update for update in updates if not math.isfinite(update.value_grad_norm or 0.0)]
        scale = self.trainer.critic.loss_scale if self.trainer.critic else None
        if skipped and scale and scale.value > 1 and all(math.isfinite(u.value_loss or 0.0) for u in skipped):
            say(f"step {self.state.step}: float16 overflowed in the critic, whose loss scale is now {scale.value:g}.")
        elif skipped:
            warn(f"step {self.state.step}: the critic skipped {len(skipped)} update(s) that were not finite.")

    @property
    def _samples(self) -> bool:
        return self.inputs.algorithm.source == "samples"

    def _metrics(self, epochs: list[list[Update]], began: float) -> dict[str, Any]:
        trainer, attempts = self.trainer, self.source.attempts
        row = {"step": self.state.step + 1, "lr": trainer.policy.lr} | metrics.step_metrics(trainer, epochs)
        if self._samples:
            row |= metrics.of_samples(attempts, epochs, trainer.hp)
        if not self.inputs.algorithm.scalar_head:
            tokens = sum(attempt.episode.action_count for attempt in attempts + self.source.greedy_attempts)
            row |= {"tokens/sampled": tokens, "tokens/sampled_total": self.state.sampled_tokens + tokens}
        row |= {f"time/{phase}": seconds for phase, seconds in trainer.clock.seconds.items()}
        row["time/step"] = time.perf_counter() - began
        arch = trainer.policy.model.arch
        peak_flops = hardware.peak_flops(self.inputs.device, self.inputs.dtype)
        peak_memories = parallel.gather(lambda: hardware.peak_memory(self.inputs.device))
        return row | metrics.of_speed(
            row, attempts, epochs, arch, peak_flops, peak_memories, lora=bool(trainer.policy.lora)
        )

    def _stop_for_lack_of_updates(self, stuck: list[str]) -> None:
        """That is an error, unless the reward is for right answers and every answer is right."""
        if stuck:
            self._log()
            own = ", ".join(map(name_of, own_parts(self.inputs.algorithm).values()))
            suspects = f". Check your algorithm's {own} too" if own else ""
            if self.inputs.dtype == torch.float16:
                suspects += ". Some models overflow in float16: try --dtype float32"
            raise diverged(stuck[-1], f"loss or its gradient was not finite for {PATIENCE} steps{suspects}")
        if not self.display.all_right():
            self._finish_step(is_last=True)
            raise TrainingStopped(
                f"for {PATIENCE} steps, no group had different scores. {self.display.ties()} {AGAINST_TIES}\n"
                f"To export the model as it is, resume with --steps {self.state.step}."
            )
        say(f"stopping early: every answer was right, and for {PATIENCE} steps no group had anything to teach.")

    def _finish_step(self, is_last: bool) -> None:
        """Evaluate if that is due, log, and save if that is due."""
        config, step = self.config, self.state.step
        is_first_or_last = step == 0 or is_last
        if self.state.unlogged and (is_first_or_last or _is_due(step, config.eval_every)):
            parallel.gather(signals.stop_if_asked)
            row, lines = self.state.unlogged
            began = time.perf_counter()
            with self._sampling():
                figures, attempts = held_out.evaluate(self.inputs, self.trainer, self.out)
            figures["time/eval"] = time.perf_counter() - began
            wrote_answers = self.inputs.algorithm.source != "pairs"
            self.display.evaluation(step, figures, attempts, show_answers=is_first_or_last and wrote_answers)
            tokenizer = self.inputs.collector.tokenizer
            answers = samples.of_evaluation(attempts, step, self.trainer, tokenizer, config.save_all_rollouts)
            self.state = replace(self.state, unlogged=(row | figures, lines + answers))
            if config.keep_best:
                self._keep_if_best(figures)
        self._log()
        if _is_due(step, config.save_every) and not self.state.idle_steps:
            self._save()

    def _log(self) -> None:
        if self.state.unlogged:
            row, lines = self.state.unlogged
            parallel.on_first_rank(lambda: self._write_logs(row, lines))
            self.state = replace(self.state, unlogged=None)

    def _write_logs(self, row: dict[str, Any], lines: list[samples.Line]) -> None:
        run_folder.append(self.out / "samples.jsonl", lines)
        run_folder.append(self.out / "metrics.jsonl", [row])
        self._copy_to_loggers(row)
        self.display.raise_alarms(row)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        try:
            with guest.settings_kept():  # the user's tools run in here
                yield
            # A signal may have killed a reward's own process, and so spoiled a score. We ask only now, when every rank
            # has scored, so that a rank whose reward hangs gets to name it first.
            parallel.gather(signals.stop_if_asked)
        except torch.OutOfMemoryError as error:
            if not parallel.is_shared(error):  # saving needs every rank, and the others are waiting elsewhere
                raise
            raise TrainingStopped(f"out of memory while sampling. {self.inputs.estimate.advice}") from error


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
