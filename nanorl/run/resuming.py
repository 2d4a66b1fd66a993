"""What --resume checks before it changes anything: that this is the same run, and that no result is at stake."""

import io
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanorl.data.python_rows import paths_of
from nanorl.run.algorithms import files_of, load_algorithm
from nanorl.run.config import Config, values_of
from nanorl.run.identity import fingerprints, models_of
from nanorl.run.paths import paths_in
from nanorl.run.plan import Plan, make_plan
from nanorl.run.saved_settings import described
from nanorl.storage import checkpoints, run_folder, upgrade
from nanorl.support.console import UserError, flag, say, warn


def _saved_values_of_changed(config: Config, out: Path) -> dict[str, Any]:
    saved = run_folder.saved_config(out)["settings"]
    return {name: saved[name] for name in run_folder.RECORDED_ON_RESUME if saved[name] != getattr(config, name)}


def as_saved(plan: Plan, stack: ExitStack) -> Plan:
    """The plan without a new learning rate or --eval-problems. That is the one that must be the same run."""
    old = _saved_values_of_changed(plan.config, Path(str(plan.config.out))) if plan.config.resume else {}
    if "critic_lr" in old and not plan.algorithm.critic:
        raise UserError("--critic-lr does nothing in this run, which has no critic. Give --lr.")
    if "eval_problems" in old:  # the data's fingerprint covers the evaluated rows
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return make_plan(replace(plan.config, **old), stack)
    return replace(plan, config=replace(plan.config, **old)) if old else plan


def record_changes(plan: Plan, out: Path, step: int, is_finished: bool) -> None:
    """In config.json, whose settings are those of the steps after `step`."""
    saved, old = run_folder.saved_config(out), _saved_values_of_changed(plan.config, out)
    if old and is_finished:
        raise UserError(
            f"the run has finished at step {step}, so a new {' and '.join(map(flag, old))} would have no effect. "
            f"Give more --steps too. To evaluate it again, use sample.py --model {out}."
        )
    # If the run has gone back to an earlier checkpoint, so have its changes.
    changes = [change | {"after_step": min(step, change["after_step"])} for change in saved.get("changes", [])]
    for name, value in old.items():
        saved["settings"][name] = new = getattr(plan.config, name)
        changes.append({"after_step": step, "setting": name, "from": value, "to": new})
        say(f"after step {step}, {flag(name)} changes from {value} to {new}")
    if "eval_problems" in old:
        saved["fingerprints"] = fingerprints(plan)
    run_folder.add_to_config(out, settings=saved["settings"], fingerprints=saved["fingerprints"], changes=changes)


def check_same_run(plan: Plan, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """`saved` is the run's config.json, and `now` is the one that would replace it."""
    config = plan.config
    data_paths = [*paths_of(config.data), *paths_of(config.eval_data)]
    changes = upgrade.changes(saved, plan.algorithm.source, plan.task.rewards.checks_answers)
    for name, fingerprint in saved["fingerprints"].items():
        if fingerprint == now["fingerprints"][name]:
            continue
        if name != "data" and upgrade.has_old_fingerprint(models_of(plan)[name], fingerprint):
            continue
        if name == "data" and upgrade.reads_same_files_differently(saved, data_paths):
            changes.insert(0, "Other rows of the data are kept or skipped, so the order of the prompts changes.")
        else:
            raise UserError(f"the {name} has changed since this run began. Put it back, or start a new run.")

    checksums_then, checksums_now = dict(saved["checksums"]), now["checksums"]
    for name, value in values_of(config).items():
        old_paths = paths_in(name, saved["settings"][name])
        for old, new in zip(old_paths, paths_in(name, described(value)), strict=True):
            if old == new or new not in checksums_now:  # the data has its fingerprint instead
                continue
            if old not in checksums_then:
                warn(f"this run has no checksum of {old}, so make sure that {new} is the same.")
            elif checksums_then[old] != checksums_now[new]:
                raise UserError(
                    f"{flag(name)} {new} differs from {old}, which this run used. "
                    "Give a copy of that, or start a new run."
                )
            checksums_then = _moved(checksums_then, Path(old).parent, Path(new).parent) | checksums_then

    algorithm_files = files_of(config.algo)  # they get their warning when the run folder keeps the new version
    for path, digest in checksums_now.items():
        if digest != checksums_then.get(path, digest) and path not in algorithm_files:
            used = "its saved settings" if path == config.recipe else "the new version"
            file = _changed(path, checksums_then[path], digest)
            warn(f"{file} has changed since this run last used it. The run goes on with {used}.")
    for name, value in saved["bound_values"].items():
        if value not in (None, now["bound_values"].get(name, value)):
            warn(f"{name} has changed since this run last used it. The run goes on with the new value.")
    if changes:  # only this once, since config.json now gets today's version
        warn("\n  ".join(["an older nanorl began this run. Its settings stay, but from here on:", *changes]))


def _moved(checksums: dict[str, Any], old: Path, new: Path) -> dict[str, Any]:
    """The files that a reward imports have moved with it."""
    inside = [path for path in checksums if Path(path).is_relative_to(old)]
    return {str(new / Path(path).relative_to(old)): checksums[path] for path in inside}


def _changed(path: str, then: Any, now: Any) -> str:
    """A model has a checksum for each of its files."""
    if not isinstance(now, dict):
        return path
    return " and ".join(str(Path(path, name)) for name in sorted(then | now) if then.get(name) != now.get(name))


def starting_point(config: Config, out: Path) -> Path | None:
    """The checkpoint to go on from, or None for a run that was stopped before it had one."""
    folder = out / "checkpoints"
    checkpoint = checkpoints.newest_whole(folder)
    if checkpoint is None and (checkpoints.saved(folder) or _has_had_a_checkpoint(out)):
        instead = f", with --model {out} to go on from its model" if run_folder.model_step(out) else ""
        raise UserError(
            f"no checkpoint in {folder} is whole, so --resume would have to start again over this run's results. "
            f"Restore a checkpoint, or start a new run with another --out{instead}."
        )
    upgrade.check_source(run_folder.read_log(out / "metrics.jsonl"), load_algorithm(config.algo).source)
    saved_step = checkpoints.read_state(checkpoint)["step"] if checkpoint else 0
    reached = max(saved_step, run_folder.model_step(out))
    if reached > config.steps:
        raise UserError(f"the run has already reached step {reached}, so --steps {config.steps} is too few.")
    return checkpoint


def _has_had_a_checkpoint(out: Path) -> bool:
    """It has a trained model, or its log goes on after a step that was saved."""
    save_every = run_folder.saved_config(out)["settings"]["save_every"]
    rows = list(run_folder.read_log(out / "metrics.jsonl"))
    for row in rows[:-1]:
        if save_every and row["step"] % save_every == 0 and row.get("updates"):
            return True
    return run_folder.model_step(out) > 0
