"""What a run remembers, and how that is saved and restored. A run that is stopped saves its last whole step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nanorl.engine import parallel
from nanorl.loop import Trainer
from nanorl.report import curves, logs, page
from nanorl.run import held_out, identity, models, trainer_state
from nanorl.run.algorithms import own_parts
from nanorl.run.config import values_of
from nanorl.run.own_loop import source_of
from nanorl.run.plan import Plan
from nanorl.run.saved_settings import python_objects
from nanorl.storage import checkpoints, run_folder, upgrade
from nanorl.storage.packed import pack, unpack
from nanorl.support import signals
from nanorl.support.console import TrainingStopped, UserError, in_notebook, note, say, warn
from nanorl.support.flags import as_flags


@dataclass(frozen=True)
class State:
    """Beside the trainer and `run.state`, this is all that a run remembers. No random generator has a state."""

    step: int = 0
    cursor: int = 0  # the next place in the stream of problems
    source_steps: int = 0
    sampled_tokens: int = 0
    idle_steps: int = 0  # steps in a row without an update
    # The last step's lines of metrics.jsonl and samples.jsonl, while they wait for its evaluation.
    unlogged: tuple[dict[str, Any], list[dict[str, Any]]] | None = field(default_factory=lambda: ({"step": 0}, []))


class Checkpointing:
    """The half of `Run` that saves and restores."""

    def _open(self, plan: Plan, trainer: Trainer, out: Path, checkpoint: Path | None) -> None:
        self._plan = plan
        self.config = plan.config
        self.out = out
        self.folder = out.absolute()  # a tool runs in a thread, and may change the current folder at any time
        self.trainer = trainer
        self.source = replace(source_of(plan, trainer.hp, plan.config.seed), clock=trainer.clock)
        self.state: dict[Any, Any] = {}  # whatever the user's loop wants back after a resume
        self._state = State()
        self._saved_step = 0
        self._optimizers_to_load = checkpoint
        if self.config.resume:
            self._restore(checkpoint)
        self._loop_state = pack(self.state)  # as of the last whole step
        # The user's own algorithm may fail between two updates, when the weights are those of no whole step.
        self._last_whole_step = trainer_state.LastWholeStep(trainer, may_fail_halfway=bool(own_parts(plan.algorithm)))
        last_logged = self._state.step - 1 if self._state.unlogged else self._state.step
        parallel.on_first_rank(lambda: run_folder.rewind_logs(out, last_logged))

    def _save(self) -> None:
        parallel.on_first_rank(lambda: identity.add_what_running_shows(self.config, self.folder))
        if self._state.step == self._saved_step:
            return
        for role, learner in reversed(self.trainer.learners.items()):  # the critic first: it would ruin the policy too
            if not models.is_sound(self._plan, learner):
                raise diverged(role, f"weights have overflowed by step {self._state.step}, so they are not saved")
        # A checkpoint must not outlive its lines in the logs.
        parallel.on_first_rank(lambda: run_folder.flush_logs(self.folder))
        tensors, state = trainer_state.tensors(self.trainer), asdict(self._state) | trainer_state.numbers(self.trainer)
        packed = {"loop_state": self._loop_state, "own_optimizers": pack(trainer_state.own_optimizers(self.trainer))}
        for name, content in packed.items():
            if not parallel.on_first_rank(partial(content.equal, pack({}))):  # most loops have neither
                tensors[name] = content if parallel.rank() == 0 else content[:0]
        checkpoints.save(self.folder / "checkpoints", self._state.step, tensors, state, self.config.keep_checkpoints)
        self._saved_step = self._state.step

    def _keep_if_best(self, figures: dict[str, float]) -> None:
        """Only the policy's weights: this checkpoint is for --model, not for --resume."""
        folder, score = self.folder / "checkpoints" / "best", held_out.score(self._plan.algorithm, figures)
        if score > parallel.on_first_rank(lambda: self._best().get("score", -math.inf)):
            weights = {f"policy/{name}": weight for name, weight in self.trainer.policy.trained().items()}
            checkpoints.write(folder, weights, {"step": self._state.step, "score": score})

    def _best(self) -> dict[str, Any]:
        """The step and the score of checkpoints/best. If it is missing or unreadable, any score will replace it."""
        try:
            return checkpoints.read_state(self.folder / "checkpoints" / "best")
        except (UserError, KeyError):
            return {}

    def _restore(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self._load(checkpoint)
        step = self._state.step
        parallel.on_first_rank(lambda: run_folder.set_aside(self.folder, step, self._unusable_checkpoints(step)))
        say(f"resuming from step {step}" + ("" if checkpoint else ": no checkpoint had been saved"))
        if self.config.keep_best and not parallel.on_first_rank(self._best):
            if step:
                warn(f"this run has no best weights, so --keep-best compares only the evaluations from step {step} on.")
            for row in run_folder.read_log(self.folder / "metrics.jsonl"):
                if row["step"] == step and "eval/problems" in row:
                    self._keep_if_best(row)

    def _unusable_checkpoints(self, step: int) -> list[Path]:
        """Those that a run which goes on from `step` must not take for its own."""
        unusable = [folder for number, folder in checkpoints.saved(self.folder / "checkpoints") if number > step]
        best = self.folder / "checkpoints" / "best"
        if best.is_dir() and (checkpoints.damage(best) or self._best()["step"] > step):
            unusable.append(best)
        return unusable

    def _load(self, checkpoint: Path) -> None:
        """All but the optimizers' state, which must wait until the user's loop has added its own optimizers."""
        parallel.gather(lambda: checkpoints.load(checkpoint, trainer_state.weights(self.trainer)))
        self.state = self._unpacked(checkpoint, "loop_state")
        saved = upgrade.state(checkpoints.read_state(checkpoint))
        trainer_state.set_numbers(self.trainer, saved)
        self._state = State(**{name: saved[name] for name in asdict(self._state)})
        self._saved_step = self._state.step
        self.source.cursor, self.source.steps = self._state.cursor, self._state.source_steps

    def _load_optimizers(self, checkpoint: Path) -> None:
        weights, saved = trainer_state.weights(self.trainer), self._unpacked(checkpoint, "own_optimizers")
        trainer_state.set_own_optimizers(self.trainer, saved)
        moments = {name: tensor for name, tensor in trainer_state.tensors(self.trainer).items() if name not in weights}
        parallel.gather(lambda: checkpoints.load(checkpoint, moments))

    def _unpacked(self, checkpoint: Path, name: str) -> dict[Any, Any]:
        is_there = name in checkpoints.names(checkpoint)
        return unpack(checkpoints.whole(checkpoint, name), self._plan.device) if is_there else {}

    def _best_step(self) -> int | None:
        """That of checkpoints/best, if no evaluation in the log was better."""
        best = self._best()
        for row in run_folder.read_log(self.folder / "metrics.jsonl") if best else ():
            if "eval/problems" in row and held_out.score(self._plan.algorithm, row) > best["score"]:
                say(f"checkpoints/best holds step {best['step']}. Step {row['step']} scored higher, but was not kept.")
                return None
        return best.get("step")

    def _write_page(self, small: bool = True) -> None:
        page.Page([logs.read(self.folder)]).save(self.folder / "report.html", small)

    def _draw(self) -> None:
        curves.draw([logs.read(self.folder)], self.folder / "curves.png")
        self._write_page(small=False)

    @contextmanager
    def _saving_on_a_stop(self) -> Iterator[None]:
        try:
            yield
        except (UserError, TrainingStopped) as error:
            stop = error
            if parallel.is_shared(error) or not self._last_whole_step.is_behind():  # saving needs every rank
                try:
                    if not isinstance(error, _Diverged):
                        self._save_last_whole_step()
                except _Diverged as divergence:
                    stop = divergence
                parallel.on_first_rank(self._draw)
            stop.args = (f"{stop}\n{self._how_to_go_on(stop)}",)
            raise stop from stop.__cause__
        except Exception as error:  # such as a mistake in the user's loop, or a GPU that is full
            if parallel.is_shared(error) and not isinstance(error, OSError):
                self._save_last_whole_step()
                error.add_note(f"The run is saved as of step {self._saved_step}.")
            raise

    def _save_and_end_process(self, stop: TrainingStopped) -> NoReturn:
        """From within a function of the user's that never lets go, so that no exception can reach our caller."""

        def fail() -> None:
            raise stop

        try:
            with self._saving_on_a_stop():
                parallel.gather(fail)  # the other ranks are waiting in a gather for that function's result
        except Exception as error:
            note(str(error))
        finally:
            signals.end_process(stop.status)

    def _save_last_whole_step(self) -> None:
        """The updates of a step that did not finish are undone first. If they cannot be, nothing is saved."""
        if not self._last_whole_step.is_behind() or self._last_whole_step.go_back():
            self._save()

    def _how_to_go_on(self, error: Exception) -> str:
        saved = f"The run is saved as of step {self._saved_step}."
        if isinstance(error, _Diverged):
            return f"{saved} Resuming unchanged would repeat this." if self._saved_step else "No checkpoint was saved."
        if in_notebook() or python_objects(values_of(self.config)):
            return f"{saved} Go on with the same Config, and out={str(self.out)!r}, resume=True"
        return f"{saved} Go on with {as_flags({'out': self.out, 'resume': True})}"


class _Diverged(TrainingStopped):
    """The weights are suspect, so they must not take the place of a good checkpoint."""


def diverged(role: str, what_happened: str) -> _Diverged:
    learning_rate = "--critic-lr" if role == "critic" else "--lr"
    return _Diverged(f"the {role}'s {what_happened}. Use a lower {learning_rate}.")
