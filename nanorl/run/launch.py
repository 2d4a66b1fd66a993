"""nanorl.train: check the inputs, claim a run folder, and run it."""

import linecache
import platform
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import datetime
from importlib import metadata
from pathlib import Path

from nanorl.engine import parallel
from nanorl.pretrained import Pretrained
from nanorl.report import loggers
from nanorl.run import checkpoints, hardware, run_folder, tiny
from nanorl.run.algorithms import files_of, load_algorithm
from nanorl.run.config import Config, values_of
from nanorl.run.inputs import Inputs
from nanorl.run.saved_settings import described, python_objects
from nanorl.run.steps import Run
from nanorl.support.console import TrainingStopped, UserError, brief, say, speaks, warn
from nanorl.support.files import write_json
from nanorl.support.given import given
from nanorl.support.user_code import blamed_on
from nanorl.support.version import __version__
from nanorl.tasks.catalog import load_task
from nanorl.tasks.rewards import reward_models
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import load_tools


def train(config: Config) -> Path | None:
    """Do what `nanorl train` does. Returns the run folder, or None after a dry run.

    Raises UserError for a mistake in the settings or the data, and TrainingStopped when the run cannot go on.
    """
    if not isinstance(config, Config):
        raise UserError(f"nanorl.train takes a nanorl.Config, not {brief(config)}.")
    if config.out and not config.resume and speaks():
        run_folder.check_unused(Path(config.out))  # before a download, and again under the lock
    loggers.check(config.logger)
    with blamed_on(files_of(config.algo)), ExitStack() as stack:
        inputs = _gather_inputs(config, stack)
        say(inputs.headline())
        if config.dry_run:
            inputs.dry_run()
            return None
        capacity = hardware.capacity(inputs.device)
        if capacity and inputs.estimate.total > capacity:
            warn(inputs.estimate.describe(capacity))
        stack.enter_context(hardware.out_of_memory_says(f"{inputs.estimate.advice} --resume accepts new memory flags."))
        try:
            return _run(inputs, stack)
        except OSError as error:
            raise TrainingStopped(
                f"{error}. Whole checkpoints are kept. Make room or repair the disk, then go on with --resume."
            ) from error


def _gather_inputs(config: Config, stack: ExitStack) -> Inputs:
    """The quick checks come first: the data, the rewards and the tools, and only then the model."""
    algorithm = load_algorithm(config.algo, config.loss_mean)
    task = load_task(config.task, config.data, config.eval_data, pairs=algorithm.source == "pairs", settings=config)
    scorer = Scorer.of(config.reward, config, task.train + task.held_out, needed=algorithm.source == "samples")
    tools = load_tools(config)

    if config.model:
        pretrained = Pretrained(config.model, may_score=algorithm.scalar_head)
    else:
        pretrained = tiny.create(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    if config.resume and config.out:
        pretrained.tokenizer.today = datetime.fromisoformat(run_folder.saved_config(Path(config.out))["began"])
    device = hardware.choose_device(config.device, pretrained.arch)
    offloads = config.offload_optimizer or config.offload_reference
    stack.enter_context(parallel.process_group(device, config.timeout_minutes, even_alone=offloads))
    with hardware.out_of_memory_says("Use a smaller --model or --reward, or name the --dtype."):
        return Inputs.of(config, algorithm, task, scorer, tools, pretrained, device)


def _run(inputs: Inputs, stack: ExitStack) -> Path:
    out = parallel.on_first_rank(lambda: _claim(inputs, stack))
    if not all(parallel.gather((out / "config.json").is_file)):
        raise UserError(f"not every machine sees {out}. Give --out a folder on a disk that they share.")
    start = inputs.pretrained
    if not inputs.config.model:
        parallel.on_first_rank(lambda: _warm_up(inputs, out / "start"))
        start = Pretrained(out / "start")
    Run(inputs, start, out).to_the_end()
    return out


def _claim(inputs: Inputs, stack: ExitStack) -> Path:
    """Lock the run folder until `stack` closes, and write down what this run is."""
    config = inputs.config
    fingerprints = {"data": inputs.data_fingerprint(), "model": config.model and inputs.pretrained.fingerprint()}
    judges = reward_models(inputs.collector.scorer.rewards)
    if judges:
        fingerprints["reward model"] = sum(judge.source.fingerprint() for judge in judges)
    label = Path(config.algo).stem if isinstance(config.algo, str) else "custom"
    out = Path(config.out) if config.out else run_folder.fresh(label)
    stack.enter_context(run_folder.locked(out))
    if config.resume:
        _check_resume(config, out, fingerprints)
    else:
        run_folder.check_unused(out)

    versions = {"nanorl": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    values = values_of(config) | {"resume": False}
    saved = {
        "format_version": run_folder.FORMAT_VERSION,
        "versions": versions,
        "fingerprints": fingerprints,
        "began": inputs.pretrained.tokenizer.today.isoformat(timespec="seconds"),
        "settings": {name: described(value) for name, value in values.items()},
        "given": sorted(given(config).keys() - {"resume"}),
        "python_objects": python_objects(values),
    }
    write_json(out / "config.json", saved)
    _keep_source(config, out)
    return out


def _check_resume(config: Config, out: Path, fingerprints: Mapping[str, object]) -> None:
    for name, fingerprint in run_folder.saved_config(out)["fingerprints"].items():
        if fingerprint != fingerprints[name]:
            raise UserError(f"the {name} has changed since this run began. Put it back, or start a new run.")
    reached = max((step for step, _ in checkpoints.saved(out / "checkpoints")), default=0)
    if reached > config.steps:
        raise UserError(f"the run has already reached step {reached}, so --steps {config.steps} is too few.")


def _keep_source(config: Config, out: Path) -> None:
    """The user's own algorithm, as it is now. linecache knows a notebook's cells as well as files."""
    sources = []
    for file in files_of(config.algo):
        linecache.checkcache(file)
        sources.append("".join(linecache.getlines(file)))
    if any(sources):
        path = run_folder.keep_algorithm_source(out, "\n\n".join(sources))
        if config.resume and path.name != "algorithm.py":
            warn(f"the algorithm's source differs from the one that this run began with. It is kept as {path}.")


def _warm_up(inputs: Inputs, start: Path) -> None:
    """Kept in the run folder, because it is also the reference of a resumed run."""
    if start.is_dir():
        return
    config, collector = inputs.config, inputs.collector
    questions = tiny.with_demonstrations(inputs.train, collector.tokenizer, collector.toolbox)
    steps, reached = tiny.warm_up(
        inputs.pretrained, questions, config.start_accuracy, config.seed, start, config.start_steps
    )
    say(f"warmed up by {steps} steps of SFT")
    if reached < config.start_accuracy and config.start_steps is None:
        warn("this task is beyond the tiny model, which will learn little. Give --model a pretrained one.")
