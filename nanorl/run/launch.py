"""nanorl.train: check the inputs, claim a run folder, and run it."""

import linecache
import platform
import tempfile
from contextlib import ExitStack
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from nanorl.engine import parallel
from nanorl.pretrained import Pretrained, open_model
from nanorl.report import loggers
from nanorl.run import hardware, resuming, teacher, tiny
from nanorl.run.algorithms import files_of, guarded, load_algorithm
from nanorl.run.config import Config, values_of
from nanorl.run.inputs import Inputs
from nanorl.run.saved_settings import described, python_objects
from nanorl.run.steps import Run
from nanorl.storage import checkpoints, run_folder
from nanorl.support.console import TrainingStopped, UserError, brief, say, speaks, warn
from nanorl.support.files import checksum, write_json
from nanorl.support.given import given
from nanorl.support.version import __version__
from nanorl.tasks.catalog import load_task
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
    with ExitStack() as stack:
        inputs = _gather_inputs(config, stack)
        say(inputs.headline())
        if config.dry_run:
            if config.resume:
                resuming.starting_point(config, Path(str(config.out)))
            inputs.dry_run()
            return None
        capacities = hardware.capacity(inputs.device), hardware.host_capacity()
        if not inputs.estimate.fits(*capacities):
            warn(inputs.estimate.describe(*capacities))
        stack.enter_context(hardware.out_of_memory_says(f"{inputs.estimate.advice} --resume accepts new memory flags."))
        try:
            return _run(inputs, stack)
        except OSError as error:
            raise TrainingStopped(
                f"{error}. Whole checkpoints are kept. Make room or repair the disk, then go on with --resume."
            ) from error


def _gather_inputs(config: Config, stack: ExitStack) -> Inputs:
    """The quick checks come first: the data, the rewards and the tools, and only then the model."""
    algorithm = guarded(load_algorithm(config.algo, config.loss_mean))
    task = load_task(config.task, config.data, config.eval_data, pairs=algorithm.source == "pairs", settings=config)
    problems, samples = task.train + task.held_out, algorithm.source == "samples"
    scorer = Scorer.of(config.reward, config, problems, needed=samples, has_teacher=algorithm.teacher)
    tools = load_tools(config)

    if config.model:
        if config.teacher and not config.resume:
            teacher.check_before_download(config.teacher, config.model)
        pretrained = _open_start(config, config.model, may_score=algorithm.scalar_head)
    else:
        pretrained = tiny.create(Path(stack.enter_context(tempfile.TemporaryDirectory())), config.task)
    if config.resume and config.out:
        pretrained.tokenizer.today = datetime.fromisoformat(run_folder.saved_config(Path(config.out))["began"])
    device = hardware.choose_device(config.device, pretrained.arch)
    offloads = config.offload_optimizer or config.offload_reference
    stack.enter_context(parallel.process_group(device, config.timeout_minutes, even_alone=offloads))
    with hardware.out_of_memory_says("Use a smaller --model or --reward, or name the --dtype."):
        return Inputs.of(config, algorithm, task, scorer, tools, pretrained, device)


def _open_start(config: Config, name: str, may_score: bool) -> Pretrained:
    """A checkpoint is soon removed by its run. So we copy it to start/, with any adapter merged in, and use that."""
    out = Path(str(config.out))
    if config.resume and (out / "start").is_dir() and name == run_folder.saved_config(out)["settings"]["model"]:
        return Pretrained(out / "start", may_score)
    model = open_model(name, may_score)
    return model.with_weights(model.weight) if checkpoints.is_checkpoint(Path(name)) else model


def _run(inputs: Inputs, stack: ExitStack) -> Path:
    out, checkpoint = parallel.on_first_rank(lambda: _claim(inputs, stack))
    if not all(parallel.gather((out / "config.json").is_file)):
        raise UserError(f"not every machine sees {out}. Give --out a folder on a disk that they share.")
    start = inputs.pretrained
    if not inputs.config.model:
        parallel.on_first_rank(lambda: _warm_up(inputs, out / "start"))
        start = Pretrained(out / "start")
    elif start.other_weights:  # a checkpoint
        parallel.on_first_rank(lambda: inputs.pretrained.save(out / "start", inputs.pretrained.weight))
        start = Pretrained(out / "start", may_score=True)
    others = [inputs.teacher] if inputs.teacher and inputs.teacher_dtype == inputs.dtype else []
    stack.enter_context(hardware.tf32_if_tolerated(start, inputs.device, inputs.dtype, *others))
    Run(inputs, start, out, checkpoint).to_the_end()
    return out


def _claim(inputs: Inputs, stack: ExitStack) -> tuple[Path, Path | None]:
    """Lock the run folder until `stack` closes, and write down what this run is.

    Returns the folder, and the checkpoint to go on from.
    """
    config = inputs.config
    record = _record_of(inputs)
    label = Path(config.algo).stem if isinstance(config.algo, str) else "custom"
    out = Path(config.out) if config.out else run_folder.fresh(label)
    stack.enter_context(run_folder.locked(out.absolute()))
    checkpoint = None
    if config.resume:
        saved = run_folder.saved_config(out)
        checkpoint = resuming.starting_point(config, out)
        resuming.check_same_run(config, saved, record)
        record["checksums"] = saved.get("checksums", {}) | record["checksums"]  # a recipe may be out of reach
        record["model_step"] = run_folder.model_step(out)
        record["start_checksum"] = saved.get("start_checksum")
    else:
        run_folder.check_unused(out)
    write_json(out / "config.json", record)
    _keep_source(config, out)
    return out, checkpoint


def _record_of(inputs: Inputs) -> dict[str, Any]:
    """The content of config.json."""
    versions = {"nanorl": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    values = values_of(inputs.config) | {"resume": False}
    return {
        "format_version": run_folder.FORMAT_VERSION,
        "versions": versions,
        "fingerprints": resuming.fingerprints(inputs),
        "checksums": resuming.checksums(inputs),
        "began": inputs.pretrained.tokenizer.today.isoformat(timespec="seconds"),
        "settings": {name: described(value) for name, value in values.items()},
        "given": sorted(given(inputs.config).keys() - {"resume"}),
        "python_objects": python_objects(values),
        "raw_text": inputs.raw,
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


def _warm_up(inputs: Inputs, start: Path) -> None:
    """Kept in the run folder, because it is also the reference of a resumed run."""
    weights = start / "model.safetensors"
    if start.is_dir():
        expected = run_folder.saved_config(start.parent).get("start_checksum")
        if expected and not (weights.is_file() and checksum(weights) == expected):
            raise UserError(f"{weights} does not match its checksum. Delete {start}, and it will be made again.")
        return
    config, collector = inputs.config, inputs.collector
    if config.env == "guess":
        questions = tiny.games_of_guess(collector.tokenizer)
    elif config.env:  # nobody has shown how to play it
        questions = []
    else:
        posed = [question for question in inputs.train if question.problem.prompt]
        questions = tiny.with_demonstrations(posed, collector.tokenizer, collector.toolbox)
    steps, reached = tiny.warm_up(
        inputs.pretrained, questions, config.start_accuracy, config.seed, start, config.start_steps
    )
    run_folder.add_to_config(start.parent, start_checksum=checksum(weights))
    say(f"warmed up by {steps} steps of SFT")
    if reached < config.start_accuracy and config.start_steps is None:
        warn("this task is beyond the tiny model, which will learn little. Give --model a pretrained one.")
