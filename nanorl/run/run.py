"""nanorl.Run: all that surrounds the loop in train.py. That is the folder, the ranks, the logs and the checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch

from nanorl.engine import parallel
from nanorl.loop import Update
from nanorl.pretrained import Pretrained
from nanorl.pretrained.chat import Prompt
from nanorl.report import loggers, metrics, samples
from nanorl.report.sample_rules import AGAINST_TIES
from nanorl.rollouts import Rollouts
from nanorl.run import hardware, held_out, model_card, models, resuming, starting
from nanorl.run.algorithms import own_parts
from nanorl.run.config import Config
from nanorl.run.display import Display
from nanorl.run.plan import make_plan
from nanorl.run.prompting import carried_by
from nanorl.run.rereading import reread
from nanorl.run.saving import Checkpointing, State, diverged
from nanorl.storage import run_folder
from nanorl.storage.packed import pack
from nanorl.support import signals
from nanorl.support.console import TrainingStopped, UserError, brief, say
from nanorl.support.user_code import name_of

PATIENCE = 5  # steps in a row without an update, after which the run stops


class Run(Checkpointing):
    """Use it in a `with` block, as train.py does. The block's end evaluates, saves and exports the model.

    On Ctrl-C or an error, the last whole step is saved. With several ranks, all must call the same methods.
    """

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise UserError(f"a run takes a nanorl.Config, not {brief(config)}.")
        if config.dry_run:
            raise UserError("a dry run has no loop. Give this Config to nanorl.train.")
        self._whole_run = self._begin_and_end(config)
        self._ends_early = False
        self._evaluated_step: int | None = None
        self._next_page = 0.0  # the earliest time at which to write it again

    def __enter__(self) -> Self:
        self._whole_run.__enter__()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._whole_run.__exit__(*error)

    def steps(self) -> Iterator[int]:
        """The numbers of the steps that are still to take, counted from 1. Each must end with `log`."""
        if self._optimizers_to_load and not self._is_over():
            self._load_optimizers(self._optimizers_to_load)
            self._optimizers_to_load = None
        self._check_between_steps()
        self._last_whole_step.remember()
        if self._state.unlogged:  # the run is new, or was stopped in an evaluation
            self.evaluate()
        while not self._is_over():
            self._write_logs()
            parallel.gather(signals.stop_if_asked)
            step = self._state.step + 1
            self._step_began = time.perf_counter()
            self.trainer.clock.seconds.clear()
            yield step
            if self._state.step != step:
                raise UserError("each step of the loop must call run.log(batch, updates) once.")
            self._loop_state = pack(self.state)

    def reread(self, batch: Rollouts, prompts: Sequence[Prompt], model: str = "policy") -> torch.Tensor:  # [rows, time]
        """Each completion's log-probs after another prompt, under the "policy", the "teacher" or the "reference".

        A prompt is a text or a list of messages. It takes the place of the row's own, and is framed as that was.
        """
        return reread(self._plan, self.trainer, batch, prompts, model)

    def log(self, batch: Rollouts, updates: list[list[Update]]) -> None:
        """End the step, and record its metrics and rollouts. `updates` is what `trainer.step` returned."""
        row, episodes, chat = self._metrics(batch, updates), self.source.episodes, self._plan.task.rules.chat
        lines = samples.of_training(episodes, row["step"], updates, self.trainer, chat, self.config.save_all_rollouts)
        self._loop_state = pack(self.state)
        unchanged = self._last_whole_step.unchanged_learners()
        idle_steps = self._state.idle_steps + 1 if unchanged else 0
        self._state = State(
            step=row["step"],
            cursor=self.source.cursor,
            source_steps=self.source.steps,
            sampled_tokens=row.get("tokens/sampled_total", 0),
            idle_steps=idle_steps % PATIENCE,
            unlogged=(row, lines),
        )
        self._last_whole_step.remember()
        self._display.step(row, episodes, updates, self.trainer)
        if idle_steps == PATIENCE:
            self._stop_for_lack_of_updates(stuck=unchanged if updates else [])

    def is_due(self, every: int) -> bool:
        """Whether the step just logged is a multiple of `every`, or the last. With 0, only the last is."""
        return self._is_over() or (every > 0 and self._state.step % every == 0)

    def evaluate(self) -> None:
        """Score the model on the held-out problems, and add the figures to this step's metrics."""
        self._check_between_steps()
        step, config = self._state.step, self.config
        if step == self._evaluated_step:
            return
        unevaluated = self._state.unlogged or parallel.on_first_rank(lambda: run_folder.unevaluated(self.folder, step))
        if not unevaluated:  # it was, before the run was resumed
            return
        parallel.gather(signals.stop_if_asked)
        began = time.perf_counter()
        hardware.return_freed_memory()
        figures, episodes = held_out.evaluate(self._plan, self.trainer, self.folder)
        hardware.return_freed_memory()
        figures["time/eval"] = time.perf_counter() - began
        wrote_answers = self._plan.algorithm.source != "pairs"
        self._display.evaluation(step, figures, episodes, show_answers=wrote_answers and (step == 0 or self._is_over()))

        row, lines = unevaluated
        chat = self._plan.task.rules.chat
        answers = samples.of_evaluation(episodes, step, self.trainer, chat, config.save_all_rollouts)
        if not self._state.unlogged:  # the step is in the logs already, and is now written again
            parallel.on_first_rank(lambda: run_folder.rewind_logs(self.folder, step - 1))
        self._state = replace(self._state, unlogged=(row | figures, lines + answers))
        self._evaluated_step = step
        if config.keep_best:
            self._keep_if_best(figures)
        self._write_logs()
        if not self._is_over():  # the end of the run writes the page anyway
            parallel.on_first_rank(self._refresh_page)

    def _refresh_page(self) -> None:
        """A long log takes seconds to read. Then the page gets at most a fiftieth of the run's time."""
        began = time.perf_counter()
        if began >= self._next_page:
            self._write_page()
            seconds = time.perf_counter() - began
            self._next_page = began + 50 * seconds if seconds > 1 else 0.0

    def save(self) -> None:
        """Write a checkpoint. A step without an update gets none: it could only displace a better one."""
        self._check_between_steps()
        self._write_logs()
        if not self._state.idle_steps:
            self._save()

    @property
    def budget_spent(self) -> float:
        """The share of --token-budget that is gone."""
        return self._state.sampled_tokens / (self.config.token_budget or math.inf)

    def _is_over(self) -> bool:
        return self._state.step >= self.config.steps or self.budget_spent >= 1 or self._ends_early

    def _check_between_steps(self) -> None:
        if self._last_whole_step.is_behind():
            raise UserError("the weights have changed since the last step ended. Call run.log(batch, updates) first.")
        self._loop_state = pack(self.state)

    @contextmanager
    def _begin_and_end(self, config: Config) -> Iterator[None]:
        with ExitStack() as stack:
            plan = make_plan(config, stack)
            out, checkpoint, start = starting.begin(resuming.as_saved(plan, stack), stack)
            self._open(plan, models.make_trainer(plan, start), out, checkpoint)
            if config.resume:
                is_finished = self._is_over() and not self._state.unlogged
                parallel.on_first_rank(
                    lambda: resuming.record_changes(plan, self.folder, self._state.step, is_finished)
                )
            self._display = Display(plan.config, self._state.step, out, plan.overlap)

            wanted_loggers = config.logger if parallel.rank() == 0 else ()
            next_to_log = self._state.step if self._state.unlogged else self._state.step + 1
            copies = loggers.opened(wanted_loggers, self.folder, next_to_log)
            deferred_signals = signals.deferred(last_resort=self._save_and_end_process)
            with self._display.bar, copies as self._copy_to_loggers, deferred_signals, self._saving_on_a_stop():
                yield
                self.evaluate()
                self._save()
            self._export(start)
            models.let_go_of_shards(self.trainer)

    def _export(self, start: Pretrained) -> None:
        record = run_folder.saved_config(self.folder)
        fingerprint = record["fingerprints"]["model"]  # the tiny model has none
        if self.config.lora_rank and fingerprint and parallel.on_first_rank(start.fingerprint) != fingerprint:
            raise TrainingStopped(
                f"{start.folder} has changed during this run, so the adapters cannot be merged into it. "
                "They are saved in the checkpoint. Put that model back, then go on with --resume."
            )
        models.export(self._plan, self.trainer.policy, start.with_settings(carried_by(record)), self.folder)
        parallel.on_first_rank(lambda: run_folder.add_to_config(self.folder, model_step=self._state.step))
        learns_from_pairs = self._plan.algorithm.source == "pairs"
        parallel.on_first_rank(lambda: model_card.write_cards(self.folder, learns_from_pairs, self._plan.overlap))
        parallel.on_first_rank(self._draw)
        self._display.finish(self.out, self._best_step())

    def _metrics(self, batch: Rollouts, updates: list[list[Update]]) -> dict[str, Any]:
        plan, trainer, episodes = self._plan, self.trainer, self.source.episodes
        row = {"step": self._state.step + 1, "lr": trainer.policy.lr} | metrics.step_metrics(trainer, updates)
        if plan.algorithm.source == "samples" and episodes:
            row |= metrics.of_samples(episodes, batch, self.source.hp)
        if not plan.algorithm.scalar_head:
            tokens = sum(episode.action_count for episode in episodes + self.source.greedy_episodes)
            row |= {"tokens/sampled": tokens, "tokens/sampled_total": self._state.sampled_tokens + tokens}
        row |= {f"time/{phase}": seconds for phase, seconds in trainer.clock.seconds.items()}
        row["time/step"] = time.perf_counter() - self._step_began
        peak_flops = hardware.peak_flops(plan.device, plan.dtype)
        peak_memories = parallel.gather(lambda: hardware.peak_memory(plan.device))
        arch, lora = trainer.policy.model.arch, bool(trainer.policy.lora)
        return row | metrics.of_speed(row, episodes, updates, arch, peak_flops, peak_memories, lora)

    def _write_logs(self) -> None:
        """A step's lines wait until now, since an evaluation may still add to them."""

        def write(row: dict[str, Any], lines: list[samples.Line]) -> None:
            run_folder.append(self.folder / "samples.jsonl", lines)
            run_folder.append(self.folder / "metrics.jsonl", [row])
            self._copy_to_loggers(row)
            self._display.raise_alarms(row)

        if unlogged := self._state.unlogged:
            parallel.on_first_rank(lambda: write(*unlogged))
            self._state = replace(self._state, unlogged=None)

    def _stop_for_lack_of_updates(self, stuck: list[str]) -> None:
        """That is an error, unless every answer is right. `stuck` learners had updates, but none that was finite."""
        if stuck:
            self._write_logs()
            own = ", ".join(map(name_of, own_parts(self._plan.algorithm).values()))
            suspects = f". Check your algorithm's {own} too" if own else ""
            if self._plan.dtype == torch.float16:
                suspects += ". Some models overflow in float16: try --dtype float32"
            raise diverged(stuck[-1], f"loss or its gradient was not finite for {PATIENCE} steps{suspects}")
        self._ends_early = True
        if not self._display.all_right():
            self.evaluate()
            raise TrainingStopped(
                f"for {PATIENCE} steps, no group had different scores. {self._display.ties()} {AGAINST_TIES}\n"
                f"To export the model as it is, resume with --steps {self._state.step}."
            )
        say(f"stopping early: every answer was right, and for {PATIENCE} steps no group had anything to teach.")
