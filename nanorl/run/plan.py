"""From a Config to all that a run needs, checked and tokenized. Mistakes show here, before any slow work."""

import functools
import math
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import torch

from nanorl.data.problems import FROM_A_SEED
from nanorl.data.python_rows import paths_of
from nanorl.drawing import Sampling
from nanorl.engine import parallel
from nanorl.losses import Algorithm
from nanorl.losses.reinforce import score_function_loss
from nanorl.losses.sft import unit_advantages
from nanorl.pretrained import Pretrained, open_model
from nanorl.report import loggers
from nanorl.run import hardware, memory, tiny
from nanorl.run.algorithms import guarded, load_algorithm, unused_settings
from nanorl.run.assembly import Assembly, assemble, check_learnable_with_lora, load_work
from nanorl.run.config import Config, values_of
from nanorl.run.paths import map_paths, model_paths
from nanorl.run.prompting import Inheritance, announce
from nanorl.run.recipes import read_recipe
from nanorl.run.saved_settings import described
from nanorl.run.teacher import check_before_download, check_same_ending, open_teacher
from nanorl.storage import checkpoints, run_folder
from nanorl.support.console import UserError, brief, say, speaks, warn
from nanorl.support.given import given
from nanorl.tasks import catalog
from nanorl.tasks.loading import load_split, overlap, some_of
from nanorl.tasks.reward_model import open_reward_model

_LEARNS_FROM = {"samples": "its own samples", "demonstrations": "the data's completions", "pairs": "the data's pairs"}


@dataclass(frozen=True)
class Plan(Assembly):
    """With what only a training run has."""

    config: Config
    algorithm: Algorithm
    critic: Pretrained | None
    teacher: Pretrained | None
    teacher_dtype: torch.dtype  # it may tolerate rounding less well than the student does
    opened: dict[str, tuple[str, Pretrained]]  # a role, as in `model_paths` -> the name that was opened, and the model
    estimate: memory.Estimate
    overlap: int  # how many of the evaluated problems are also trained on


def make_plan(config: Config, stack: ExitStack) -> Plan:
    """It also joins the other ranks, until `stack` closes."""
    if config.out and not config.resume and speaks():
        run_folder.check_unused(Path(config.out))  # before a download, and again under the lock
    loggers.check(config.logger)
    config, names = _with_inherited(config), _names_to_open(config)
    algorithm = guarded(load_algorithm(config.algo, config.loss_mean))
    split = load_split(config.task, config.data, config.eval_data, config, pairs=algorithm.source == "pairs")
    split = replace(split, held_out=some_of(split.held_out, config.eval_problems))
    judges = {path: names[role] for role, path in model_paths(values_of(config)).items() if role.startswith("reward")}
    rewards = map_paths("reward", config.reward, lambda path: judges.get(path, path))
    work = load_work(config, split, rewards, algorithm)
    work = replace(work, rewards=replace(work.rewards, max_steps=config.steps))

    pretrained = _open_start(config, names.get("model"), algorithm, stack)
    _warn_of_doubtful_settings(config, algorithm, pretrained)
    critic = open_reward_model(names["critic"], "--critic") if config.critic else None
    if critic and critic.tokenizer.vocabulary() != pretrained.tokenizer.vocabulary():
        raise UserError("--critic reads the policy's tokens, so it needs the same tokenizer. Leave it out.")
    teacher = open_teacher(names["teacher"], pretrained.tokenizer) if config.teacher else None
    if teacher and not config.resume:
        check_same_ending(teacher.tokenizer, pretrained.tokenizer)

    device = hardware.choose_device(config.device, pretrained.arch)
    offloads = config.offload_optimizer or config.offload_reference
    stack.enter_context(parallel.process_group(device, config.timeout_minutes, even_alone=offloads))
    with hardware.out_of_memory_says("Use a smaller --model or --reward, or name the --dtype."):
        assembly = assemble(
            work,
            pretrained,
            device,
            Sampling(max_new_tokens=config.max_new_tokens, temperature=config.temperature),
            dtype=config.dtype,
            max_prompt_tokens=config.max_prompt_tokens or math.inf,
            max_answer_tokens=config.max_answer_tokens,
            sampler_rows=config.sampler_rows,
            micro_batch_tokens=config.micro_batch_tokens,
            context=min(pretrained.arch.context, (teacher or pretrained).arch.context),  # both read whole episodes
        )
        teacher_dtype = hardware.choose_dtype(config.dtype, teacher, device) if teacher else assembly.dtype
    if config.lora_rank and config.model and not (config.resume or algorithm.scalar_head):
        check_learnable_with_lora(assembly)
    teacher_bytes = memory.parameter_count(teacher.arch) * teacher_dtype.itemsize if teacher else 0
    config, estimate = _fitted_to_memory(config, assembly, teacher_bytes)
    models = {"model": pretrained, "critic": critic, "teacher": teacher}
    models |= {f"reward-{number}": judge.source for number, judge in enumerate(work.rewards.models, 1)}
    plan = Plan(
        **vars(assembly),
        config=config,
        algorithm=algorithm,
        critic=critic,
        teacher=teacher,
        teacher_dtype=teacher_dtype,
        opened={role: (names[role], model) for role, model in models.items() if model and role in names},
        estimate=estimate,
        overlap=overlap(assembly.task.problems, assembly.held_out.problems) if split.is_the_users else 0,
    )
    say(_headline(plan))
    return plan


def _with_inherited(config: Config) -> Config:
    """It goes on as its starting model was prompted, unless the task, a recipe or the user says otherwise."""
    if config.resume or not config.model:
        return config
    recipe = read_recipe(Config, config.recipe, given(config)) if config.recipe else {}
    settled = dict.fromkeys(unused_settings(config.algo)) | catalog.entry(config.task).defaults | recipe | given(config)
    inherited = Inheritance.of(config.model).prompting(settled)
    announce(config.model, inherited)
    return replace(config, **inherited) if inherited else config


def _names_to_open(config: Config) -> dict[str, str]:
    """By role. A resumed run uses its own copy of a model, if it has one and the user names no other."""
    names, out = model_paths(values_of(config)), Path(str(config.out))
    if config.resume:
        for role, path in model_paths(run_folder.saved_config(out)["settings"]).items():
            if names.get(role) == path and run_folder.kept_copy(out, role).is_dir():
                names[role] = str(run_folder.kept_copy(out, role).absolute())
    return names


def _open_start(config: Config, name: str | None, algorithm: Algorithm, stack: ExitStack) -> Pretrained:
    """A checkpoint's adapter is merged in, so that its copy in start/ is a whole model."""
    saved = run_folder.saved_config(Path(str(config.out))) if config.resume else None
    if not name:
        model = tiny.create(Path(stack.enter_context(tempfile.TemporaryDirectory())), config.task)
    else:
        if config.teacher and not saved:
            check_before_download(config.teacher, name)
        model = open_model(name, may_score=algorithm.scalar_head)
        if checkpoints.is_checkpoint(Path(name)):
            model = model.with_weights(model.weight)
    if saved:
        model.tokenizer = replace(model.tokenizer, today=datetime.fromisoformat(saved["began"]))
    return model


def _fitted_to_memory(config: Config, assembly: Assembly, teacher_bytes: int) -> tuple[Config, memory.Estimate]:
    judges = [judge.model for judge in assembly.task.rewards.models if judge.model]
    estimate_for = functools.partial(
        memory.estimate,
        arch=assembly.pretrained.arch,
        device=assembly.device.type,
        itemsize=assembly.dtype.itemsize,
        ranks=parallel.size(),
        prompt=max(len(row.prompt) for row in assembly.task.rows + assembly.held_out.rows),
        shortest_prompt=min(len(row.prompt) for row in assembly.task.rows),
        sampler_rows=assembly.sampling.max_rows,
        reward_models=sum(weight.nbytes for judge in judges for weight in judge.parameters()),
        eval_problems=len(assembly.held_out),
        teacher=teacher_bytes,
        answer=max((len(episode.completion) for group in assembly.task.given for episode in group), default=0),
    )
    free = min(parallel.gather(lambda: hardware.free_memory(assembly.device) or 0))
    config = memory.with_fitting_micro_batch(config, estimate_for, assembly.device, free)
    return config, estimate_for(config)


def _headline(plan: Plan) -> str:
    config, arch = plan.config, plan.pretrained.arch
    size = f"{memory.parameter_count(arch):,} parameters"
    if config.lora_rank:
        size += f" and {memory.parameter_count(arch, config.lora_rank):,} in LoRA adapters"
    dtype = str(plan.dtype).removeprefix("torch.")
    own_settings = "".join(f", {name} {brief(value)}" for name, value in config.set.items())
    data = " and ".join(paths_of(config.data)) or described(config.data)
    rows = f"{len(plan.task):,} training rows"
    if plan.work.maker and plan.task.rows[0].problem is FROM_A_SEED:
        data, rows = plan.work.maker.name, "a fresh seed for each problem"
    learns_from = _LEARNS_FROM[plan.algorithm.source]
    if plan.teacher:
        rewards = ", ".join(reward.name for reward in plan.task.rewards.functions)
        learns_from += f", graded by {config.teacher} with " + (f"the reward {rewards}" if rewards else "no reward")
    evaluated = (
        f"for evaluation ({plan.overlap:,} of them also in training)" if plan.overlap else "held out for evaluation"
    )
    return (
        f"{described(config.algo)} on {data or config.task}: {rows}, {len(plan.held_out):,} {evaluated}\n"
        f"{config.model or 'a tiny model'}: {size}, {dtype}, {parallel.size()} x {plan.device.type}\n"
        f"{config.steps:,} steps on {learns_from}, learning rate {config.lr:g} ({config.lr_decay}){own_settings}"
    )


def _warn_of_doubtful_settings(config: Config, algorithm: Algorithm, pretrained: Pretrained) -> None:
    has_no_ratio = algorithm.token_loss is score_function_loss and algorithm.advantages is not unit_advantages
    if has_no_ratio and algorithm.source == "samples" and config.epochs * config.mini_batches > 1:
        algo = described(config.algo)
        warn(f"{algo} has no ratio, so every update of a batch after the first is off policy and biased.")
    if config.steps and config.model and tiny.is_tiny(pretrained) and "lr" not in given(config):
        suitable = tiny.defaults(algorithm, config.task)["lr"]
        if config.lr < suitable / 10:
            warn(
                f"--model is nanorl's tiny model, and the learning rate of {config.lr:g} is meant for large ones. "
                f"It will learn almost nothing. Give --lr {suitable:g}."
            )
