"""The start of a run: claim its folder, write down what the run is, and find the weights that it starts from."""

import itertools
import linecache
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from nanorl.engine import parallel
from nanorl.pretrained import Pretrained, open_model
from nanorl.rollouts import Episode
from nanorl.run import hardware, identity, prompting, resuming, tiny
from nanorl.run.algorithms import files_of
from nanorl.run.config import Config, configs_of_tasks, values_of
from nanorl.run.plan import Plan
from nanorl.run.saved_settings import described, python_objects
from nanorl.storage import run_folder
from nanorl.support.console import TrainingStopped, UserError, say, warn
from nanorl.support.files import checksum, write_json
from nanorl.support.given import given
from nanorl.support.version import __version__
from nanorl.tasks import catalog
from nanorl.tasks.text_task import TextTask


def begin(plan: Plan, stack: ExitStack) -> tuple[Path, Path | None, Pretrained]:
    """Returns the run folder, the checkpoint to go on from, and the starting model."""
    capacities = hardware.capacity(plan.device), hardware.host_capacity()
    if not plan.estimate.fits(*capacities):
        warn(plan.estimate.describe(*capacities))
    stack.enter_context(hardware.out_of_memory_says(f"{plan.estimate.advice} --resume accepts new memory flags."))
    stack.enter_context(_disk_errors_explained())

    out, checkpoint = parallel.on_first_rank(lambda: _claim(plan, stack))
    if not all(parallel.gather((out / "config.json").is_file)):
        raise UserError(f"not every machine sees {out}. Give --out a folder on a disk that they share.")
    parallel.on_first_rank(lambda: _keep_models(plan, out))
    if not plan.config.model:
        parallel.on_first_rank(lambda: _warm_up(plan, out / "start"))
    start = plan.pretrained
    if not plan.config.model or run_folder.run_of(Path(plan.opened["model"][0])):  # it has just been made, or kept
        start = open_model(str(run_folder.kept_copy(out.absolute(), "model")), may_score=True)
    others = [plan.teacher] if plan.teacher and plan.teacher_dtype == plan.dtype else []
    stack.enter_context(hardware.tf32_if_tolerated(start, plan.device, plan.dtype, *others))
    return out, checkpoint, start


def _keep_models(plan: Plan, out: Path) -> None:
    """Another run replaces its model and removes its checkpoints as it goes on, and this run must still resume."""
    for role, (name, model) in plan.opened.items():
        if run_folder.run_of(Path(name)):
            folder = out / "start" if role == "model" and not model.adapter else out / "inputs" / role
            model.with_settings(prompting.Inheritance.of(name).settings).keep(folder)


@contextmanager
def _disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingStopped(
            f"{error}. Whole checkpoints are kept. Make room or repair the disk, then go on with --resume."
        ) from error


def _claim(plan: Plan, stack: ExitStack) -> tuple[Path, Path | None]:
    """Lock the run folder until `stack` closes, and write down what this run is.

    Returns the folder, and the checkpoint to go on from.
    """
    config = plan.config
    record = _record_of(plan)
    label = Path(config.algo).stem if isinstance(config.algo, str) else "custom"
    out = Path(config.out) if config.out else run_folder.fresh(label)
    stack.enter_context(run_folder.locked(out.absolute()))
    checkpoint = None
    if config.resume:
        saved = run_folder.saved_config(out)
        checkpoint = resuming.starting_point(config, out)
        record["checksums"] |= identity.file_checksums(path for path in saved["checksums"] if path.endswith(".py"))
        resuming.check_same_run(plan, saved, record)
        record["bound_values"] |= {name: None for name, value in saved["bound_values"].items() if value is None}
        record["checksums"] = saved["checksums"] | record["checksums"]  # a recipe may be out of reach
        record["changes"] = saved.get("changes", [])
        record["model_step"] = run_folder.model_step(out)
        record["start_checksum"] = saved.get("start_checksum")
    else:
        run_folder.check_unused(out)
    write_json(out / "config.json", record)
    _keep_source(config, out)
    prompting.remember_own_code(out, record["settings"])
    return out, checkpoint


def _record_of(plan: Plan) -> dict[str, Any]:
    """The content of config.json."""
    versions = {"nanorl": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    values = values_of(plan.config) | {"resume": False}
    return {
        "format_version": run_folder.FORMAT_VERSION,
        "versions": versions,
        "fingerprints": identity.fingerprints(plan),
        "checksums": identity.checksums(plan),
        "bound_values": identity.bound_values(plan.config),
        "began": plan.pretrained.tokenizer.today.isoformat(timespec="seconds"),
        "settings": {name: described(value) for name, value in values.items()},
        "given": sorted(given(plan.config).keys() - {"resume"}),
        "python_objects": python_objects(values),
        "raw_text": plan.task.rules.chat.raw,
        "raw_tasks": {name: each.task.rules.chat.raw for name, each in plan.tasks.items() if name},
        "sft_tokens": True,
    }


def _keep_source(config: Config, out: Path) -> None:
    """The user's own algorithm, as it is now. linecache knows a notebook's cells as well as files."""
    files = files_of(config.algo)
    sources = []
    for file in files:
        linecache.checkcache(file)
        sources.append("".join(linecache.getlines(file)))
    if any(sources):
        path = run_folder.keep_algorithm_source(out, "\n\n".join(sources))
        if config.resume and path.name != "algorithm.py":
            warn(
                f"the algorithm's source differs from the one that this run began with: see {', '.join(files)}. "
                f"The run goes on with the new version, which is kept as {path}."
            )


def _warm_up(plan: Plan, start: Path) -> None:
    """Kept in the run folder, because it is also the reference of a resumed run."""
    weights = start / "model.safetensors"
    if start.is_dir():
        expected = run_folder.saved_config(start.parent).get("start_checksum")
        if expected and not (weights.is_file() and checksum(weights) == expected):
            raise UserError(f"{weights} does not match its checksum. Delete {start}, and it will be made again.")
        return
    config, configs = plan.config, configs_of_tasks(plan.config)
    of_tasks = [_warm_up_examples(configs[part.name], part) for part in plan.task.parts]
    most = max(map(len, of_tasks))  # each task gets an equal part of the warm-up, whatever its size
    examples = [example for own in of_tasks for example in itertools.islice(itertools.cycle(own), most)]
    blank = plan.pretrained.with_settings(prompting.prompting_in(values_of(config)))
    steps = tiny.warm_up(blank, examples, config.start_accuracy, config.seed, start, config.start_steps)
    run_folder.add_to_config(start.parent, start_checksum=checksum(weights))
    say(f"warmed up by {steps} steps of SFT")


def _warm_up_examples(config: Config, task: TextTask) -> list[list[Episode]]:
    entry = catalog.entry(config.task)
    if entry.warm_up:
        examples = entry.warm_up(task.rules.chat)
    elif config.env:  # nobody has shown how to play it
        examples = []
    else:
        examples = tiny.demonstrations(task.problems, task.rules.chat, task.rules.toolbox)
    return [[replace(episode, log={"task": task.name}) for episode in group] for group in examples]
