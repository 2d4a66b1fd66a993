"""From a Config to all that a run needs, checked and tokenized. Mistakes show here, before any slow work."""

import functools
import itertools
import json
import zlib
from contextlib import closing
from dataclasses import dataclass, replace
from operator import itemgetter

import torch

from nanorl.collect import Attempt, Collector, Question, demonstrations, pairs
from nanorl.data.problems import Task, without_address
from nanorl.data.python_rows import paths_of
from nanorl.engine import parallel
from nanorl.losses import Algorithm
from nanorl.losses.reinforce import score_function_loss
from nanorl.losses.sft import unit_advantages
from nanorl.model import Architecture
from nanorl.pretrained import Pretrained, Tokenizer
from nanorl.rollouts import Episode
from nanorl.run import hardware, memory, setup, tiny
from nanorl.run.config import Config, values_of
from nanorl.run.saved_settings import described, python_objects
from nanorl.run.teacher import open_teacher
from nanorl.sampler import Sampling
from nanorl.support import guest
from nanorl.support.console import UserError, brief, printable, say, warn
from nanorl.support.declarations import warn_if_source_is_presumed
from nanorl.support.flags import as_flags
from nanorl.support.given import given
from nanorl.support.settings import defaults_of
from nanorl.tasks.environments import FROM_A_SEED
from nanorl.tasks.reward_model import open_reward_model
from nanorl.tasks.row_report import NoRowLeft
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import Tools

_LEARNS_FROM = {"samples": "its own samples", "demonstrations": "the data's completions", "pairs": "the data's pairs"}


@dataclass
class Inputs:
    config: Config
    algorithm: Algorithm
    pretrained: Pretrained
    critic: Pretrained | None
    device: torch.device
    dtype: torch.dtype
    train: list[Question]
    held_out: list[Question]
    collector: Collector
    estimate: memory.Estimate
    raw: bool  # no chat template: by the flag, or because the data's prompts were cut from whole texts
    teacher: Pretrained | None = None
    teacher_dtype: torch.dtype = torch.float32  # it may tolerate rounding less well than the student does

    @staticmethod
    def of(
        config: Config,
        algorithm: Algorithm,
        task: Task,
        scorer: Scorer,
        tools: Tools,
        pretrained: Pretrained,
        device: torch.device,
    ) -> "Inputs":
        arch = pretrained.arch
        _warn_of_doubtful_settings(config, algorithm, pretrained)
        critic = open_reward_model(config.critic, "--critic") if config.critic else None
        if critic and critic.tokenizer.vocabulary() != pretrained.tokenizer.vocabulary():
            raise UserError("--critic reads the policy's tokens, so it needs the same tokenizer. Leave it out.")
        teacher = open_teacher(config.teacher, pretrained.tokenizer) if config.teacher else None
        if teacher:  # both must be able to read a whole episode
            arch = replace(arch, context=min(arch.context, teacher.arch.context))

        sampling = Sampling(max_new_tokens=config.max_new_tokens, temperature=config.temperature)
        collector = setup.make_collector(pretrained.tokenizer, config, scorer, tools, sampling)
        raw = setup.is_raw(config, algorithm, task.train)
        train, held_out = _questions(config, algorithm, task, collector, arch, raw)

        dtype = hardware.choose_dtype(config.dtype, pretrained, device)
        teacher_dtype = hardware.choose_dtype(config.dtype, teacher, device) if teacher else dtype
        setup.limit_rows(collector, train + held_out, arch, device, dtype, config.sampler_rows)
        reward_model_bytes = setup.load_reward_models(
            scorer, config.dtype, device, config.unfinished_score, config.micro_batch_tokens
        )
        estimate_for = functools.partial(
            memory.estimate,
            arch=arch,
            device=device.type,
            itemsize=dtype.itemsize,
            ranks=parallel.size(),
            prompt=max(len(question.prompt) for question in train + held_out),
            shortest_prompt=min(len(question.prompt) for question in train),
            sampler_rows=collector.sampling.max_rows,
            reward_models=reward_model_bytes,
            eval_problems=len(held_out),
            teacher=memory.parameter_count(teacher.arch) * teacher_dtype.itemsize if teacher else 0,
        )
        free = min(parallel.gather(lambda: hardware.free_memory(device) or 0))
        config = memory.with_fitting_micro_batch(config, estimate_for, device, free)
        estimate = estimate_for(config)
        return Inputs(
            config,
            algorithm,
            pretrained,
            critic,
            device,
            dtype,
            train,
            held_out,
            collector,
            estimate,
            raw,
            teacher,
            teacher_dtype,
        )

    def data_fingerprint(self) -> int:
        problems = [question.problem for question in self.train + self.held_out]
        rows = [(p.prompt, p.answer, p.demonstration, p.columns, *filter(None, [p.rejected])) for p in problems]
        try:
            text = json.dumps(rows, sort_keys=True, default=without_address)
        except TypeError:  # a cell from Python is a dict with keys that JSON cannot hold or sort
            text = without_address(rows)
        return zlib.crc32(text.encode(errors="replace"))

    def headline(self) -> str:
        config = self.config
        parameters = memory.parameter_count(self.pretrained.arch)
        size = f"{parameters:,} parameters"
        if config.lora_rank:
            size += f" and {memory.parameter_count(self.pretrained.arch, config.lora_rank):,} in LoRA adapters"
        dtype = str(self.dtype).removeprefix("torch.")
        own_settings = "".join(f", {name} {brief(value)}" for name, value in config.set.items())
        data = " and ".join(paths_of(config.data)) or described(config.data)
        rows = f"{len(self.train):,} training rows"
        learns_from = _LEARNS_FROM[self.algorithm.source]
        if self.teacher:
            rewards = ", ".join(reward.name for reward in self.collector.scorer.rewards)
            learns_from += f", graded by {config.teacher} with " + (f"the reward {rewards}" if rewards else "no reward")
        environments = self.collector.environments
        if environments and self.train[0].problem is FROM_A_SEED:
            data, rows = environments.maker.name, "a fresh seed for each problem"
        return (
            f"{described(config.algo)} on {data or config.task}: {rows}, "
            f"{len(self.held_out):,} held out for evaluation\n"
            f"{config.model or 'a tiny model'}: {size}, {dtype}, "
            f"{parallel.size()} x {self.device.type}\n"
            f"{config.steps:,} steps on {learns_from}, "
            f"learning rate {config.lr:g} ({config.lr_decay}){own_settings}"
        )

    def dry_run(self) -> None:
        tokenizer, first = self.collector.tokenizer, self.train[0]
        for model in filter(None, [self.pretrained if self.config.model else None, self.teacher]):
            for name in model.shapes:  # each is there, and has its shape
                model.weight(name)
        _show_settings(self.config)
        self._show_first_row()
        text = first.problem.demonstration or "I do not know."
        episode = Episode(first.prompt, completion=tokenizer.encode(text) + tokenizer.stop_ids[:1], finished=True)
        attempt = Attempt(first, episode, text)
        with guest.settings_kept(), closing(self.collector):
            if self.collector.environments:
                self._try_one_turn(attempt)
            self.collector.score([attempt])
        for name, value in attempt.rewards.items():
            say(f"reward {name} gives {value} for the completion {brief(text, 200)}")
        toolbox = self.collector.toolbox
        if toolbox:
            say(f"tools: {', '.join(toolbox.tools)}, in the format {type(toolbox.format).__name__.lower()}")
        say(self.estimate.describe(hardware.capacity(self.device), hardware.host_capacity()))

    def _try_one_turn(self, attempt: Attempt) -> None:
        env = self.collector.make_env(attempt.question)
        env.reset()
        step = env.step(attempt.episode.completion)
        attempt.record = env.record
        if step.observation:
            text = self.collector.tokenizer.decode(step.observation, special=True)
            say(f"after the action {brief(attempt.text)}, the model reads:\n{printable(text)}")

    def _show_first_row(self) -> None:
        tokenizer, first = self.collector.tokenizer, self.train[0]
        if self.algorithm.source == "samples":
            text = printable(tokenizer.decode(first.prompt, special=True))
            say(f"the first prompt, {len(first.prompt)} tokens:\n{text}")
        elif self.algorithm.source == "pairs":
            say(f"the first pair, {first.problem.place}. Its two texts share what is outside « and ».")
            for name, attempt in zip(("chosen", "rejected"), pairs([first], range(1)), strict=True):
                say(f"{name}, {_marked(attempt.episode, tokenizer)}")
        else:
            say(f"the first row, {first.problem.place}. What is between « and » is trained.")
            # A template that rewrites earlier turns makes several sequences of one row.
            sequences = [question for question in self.train if question.problem.place == first.problem.place]
            for attempt in demonstrations(sequences, range(len(sequences))):
                say(_marked(attempt.episode, tokenizer))


def _questions(
    config: Config, algorithm: Algorithm, task: Task, collector: Collector, arch: Architecture, raw: bool
) -> tuple[list[Question], list[Question]]:
    """Those to train on, and those held out. Evaluation asks a chat's last question, even with --all-turns."""
    encode = functools.partial(
        setup.make_questions,
        collector=collector,
        arch=arch,
        algorithm=algorithm,
        raw=raw,
        max_prompt_tokens=config.max_prompt_tokens,
    )
    train = encode(task.train, all_turns=config.all_turns)
    try:
        return train, encode(setup.some_of(task.held_out, config.eval_problems), name="held-out rows")
    except NoRowLeft as error:
        # Of a small file, the few rows that we chose to hold out may all be ones that are skipped.
        spare = next(problem for problem in reversed(task.train) if problem.place == train[-1].problem.place)
        moved = [problem for problem in task.train if problem.key == spare.key]
        places = {problem.place for problem in moved}
        train = [question for question in train if question.problem.place not in places]
        if config.eval_data or not train:
            raise
        warn(f"of the held-out rows, {error} So {spare.place} is held out instead.")
        return train, encode(moved, name="held-out rows")


def _marked(episode: Episode, tokenizer: Tokenizer) -> str:
    text = tokenizer.decode(episode.prompt, special=True)
    for acted, run in itertools.groupby(zip(episode.completion, episode.acted, strict=True), key=itemgetter(1)):
        part = tokenizer.decode([token for token, _ in run], special=True)
        text += f"«{part}»" if acted else part
    tokens = len(episode.prompt) + len(episode.completion)
    return f"{tokens} tokens, {sum(episode.acted)} of them marked:\n{printable(text)}"


def _show_settings(config: Config) -> None:
    """As flags that give the same run. A value that the user gave may be overriding some default, so it stays."""
    values, defaults = values_of(config), defaults_of(Config)
    chosen = {} if config.resume else given(config)
    objects = python_objects(values)
    shown = {name: value for name, value in values.items() if value != defaults[name] or name in chosen}
    if shown.get("tools") == ():  # given from Python, in place of a task's tools
        shown["tools"] = "none"
    say("settings: " + as_flags({name: shown[name] for name in shown if name not in (*objects, "dry_run")}))
    if objects:
        say(f"from Python, and so without a flag: {', '.join(objects)}")


def _warn_of_doubtful_settings(config: Config, algorithm: Algorithm, pretrained: Pretrained) -> None:
    warn_if_source_is_presumed(algorithm)
    has_no_ratio = algorithm.token_loss is score_function_loss and algorithm.advantages is not unit_advantages
    if has_no_ratio and algorithm.source == "samples" and config.epochs * config.mini_batches > 1:
        algo = described(config.algo)
        warn(f"{algo} has no ratio, so every update of a batch after the first is off policy and biased.")
    if config.model and tiny.is_tiny(pretrained) and "lr" not in given(config):
        suitable = tiny.defaults(algorithm, config.task)["lr"]
        if config.lr < suitable / 10:
            warn(
                f"--model is nanorl's tiny model, and the learning rate of {config.lr:g} is meant for large ones. "
                f"It will learn almost nothing. Give --lr {suitable:g}."
            )
