"""nanorl sample: continue a prompt, or evaluate a model on held-out problems."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanorl.collect import Attempt, Collector, Question
from nanorl.data.problems import Problem
from nanorl.data.python_rows import Data, path_or_rows
from nanorl.data.reader import restyled
from nanorl.model import Transformer
from nanorl.pretrained import Pretrained, Tokenizer, open_model
from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward, uncertainty
from nanorl.report.samples import sample_rows
from nanorl.rollouts import Episode
from nanorl.run import hardware, setup
from nanorl.run.display import describe, describe_size, turn_by_turn
from nanorl.run.hardware import Dtype
from nanorl.run.policy import GenerateSettings, pose
from nanorl.storage import run_folder
from nanorl.support import guest
from nanorl.support.console import UserError, note, printable
from nanorl.support.settings import path_text, setting
from nanorl.tasks import catalog
from nanorl.tasks.environments import FROM_A_SEED
from nanorl.tasks.evaluation import summarise
from nanorl.tasks.rewards import reward_models, reward_specs
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import load_tools, tool_class

_SEEDS, _SHOWN = 100, 3  # without --eval-problems: an environment's problems, and the episodes that are printed


@dataclass(frozen=True, kw_only=True)
class SampleConfig(GenerateSettings):
    """Continue a prompt, or with --task, --data or --env, evaluate a model."""

    prompt: str | None = setting(None, "the text to answer")
    model: str | None = setting(
        None,
        "a hub name with an optional @revision, or a folder: a model, an adapter, a run or a checkpoint",
        path_text,
    )
    json: bool = setting(False, "print JSON: an object for each completion, or one for an evaluation")
    task: str | None = setting(None, f"evaluate on the held-out problems of {', '.join(catalog.DEFAULTS)}", path_text)
    data: Data | None = setting(None, "evaluate on this file's rows, or this folder's test.*; repeatable", path_or_rows)
    out: str | None = setting(
        None, "the file for an evaluation's completions; without it, a fresh one under runs/", path_text
    )
    reward: tuple[str, ...] = setting(
        (), "as in training; repeatable. With a prompt, the best of --samples is shown", reward_specs
    )
    eval_problems: int | None = setting(None, "evaluate on at most this many distinct problems", least=1)
    max_prompt_tokens: int | None = setting(None, "longer problems are skipped; without it, the task's or 512", least=1)
    dtype: Dtype = setting("auto", "of the weights")
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps; auto is cuda or cpu")


def sample(config: SampleConfig) -> None:
    if not config.model:
        raise UserError("give --model: a hub name, a model folder or a run folder.")
    has_problems = config.task or config.data or config.env or (config.prompt is None and tool_class(config.tools))
    if (config.prompt is None) == (not has_problems):
        raise UserError("give either a prompt to continue, or --task, --data or --env to evaluate on.")
    with hardware.out_of_memory_says("Lower --sampler-rows or --max-new-tokens, or try --dtype bfloat16."):
        if config.prompt is None:
            _evaluate(config, config.model)
        else:
            _continue(config, open_model(config.model), config.prompt)


def _load_models(
    config: SampleConfig, pretrained: Pretrained, collector: Collector, questions: list[Question]
) -> Transformer:
    device = hardware.choose_device(config.device, pretrained.arch)
    dtype = hardware.choose_dtype(config.dtype, pretrained, device)
    setup.load_reward_models(collector.scorer, config.dtype, device, config.unfinished_score)
    setup.limit_rows(collector, questions, pretrained.arch, device, dtype, config.sampler_rows)
    return pretrained.load(dtype, device)


def _continue(config: SampleConfig, pretrained: Pretrained, text: str) -> None:
    # Python passes on the bytes that the locale could not decode as lone surrogates.
    problem = restyled(Problem(text.encode(errors="surrogateescape").decode(errors="replace")), config)
    scorer = Scorer.of(config.reward, config, [problem], needed=False)
    collector, questions = pose([problem], pretrained, config, scorer)
    model = _load_models(config, pretrained, collector, questions)
    streamer = _Streamer(collector.tokenizer)
    if not config.json and not config.reward:
        collector.sampling = replace(collector.sampling, on_token=streamer)
    with guest.settings_kept():
        attempts = collector.sample(model, questions, [str(config.seed)], config.samples)

    if config.reward:  # best-of-N
        collector.score(attempts)
        attempts.sort(key=lambda attempt: math.inf if attempt.score is None else -attempt.score)
        if reward_models(scorer.rewards):  # it has not judged the cut-off ones, whatever their fixed score is
            attempts.sort(key=lambda attempt: not attempt.episode.finished)
    if config.json:
        for attempt in attempts:
            print(json.dumps(_as_json(attempt, with_reward=bool(config.reward))))
        return
    print(printable(attempts[0].text[streamer.shown :]))
    if not config.reward:
        for attempt in attempts[1:]:
            print(printable(f"---\n{attempt.text}"))


def _as_json(attempt: Attempt, with_reward: bool) -> dict[str, Any]:
    episode = attempt.episode
    row = {"text": attempt.text, "tokens": episode.completion, "logprobs": episode.logp, "finished": episode.finished}
    if with_reward:
        row["reward"] = attempt.score
    if attempt.calls is not None:
        row["acted"] = episode.acted
    return row


class _Streamer:
    """Prints the first completion as it grows. The others are sampled beside it, and printed afterwards."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.shown = tokenizer, 0
        self.first: Episode | None = None

    def __call__(self, episode: Episode) -> None:
        self.first = self.first or episode
        if episode is self.first:
            text = self.tokenizer.text(episode.completion).rstrip("\ufffd")  # a character may span tokens
            print(printable(text[self.shown :]), end="", flush=True)
            self.shown = max(self.shown, len(text))


def _evaluate(config: SampleConfig, name: str) -> None:
    if config.task in catalog.PREFERENCES and not config.reward:
        raise UserError(f"--task {config.task} {catalog.NEEDS_A_REWARD_MODEL}")
    defaults: dict[str, Any] = {"max_new_tokens": 256, "max_prompt_tokens": 512} | catalog.defaults(config.task)
    config = replace(config, tools=config.tools or defaults.get("tools", ()), env=config.env or defaults.get("env"))
    problems = catalog.load_task(config.task, config.data, None, hold_out=False, settings=config).held_out
    count = config.eval_problems or (_SEEDS if problems == [FROM_A_SEED] else len(problems))
    problems = setup.some_of(problems, count, with_copies=True)
    scorer, tools = Scorer.of(config.reward, config, problems), load_tools(config)

    pretrained = open_model(name)
    sampling = config.sampling(config.max_new_tokens or defaults["max_new_tokens"])
    collector = setup.make_collector(pretrained.tokenizer, config, scorer, tools, sampling)
    limit = config.max_prompt_tokens or defaults["max_prompt_tokens"]
    questions = setup.make_questions(problems, collector, pretrained.arch, raw=config.raw, max_prompt_tokens=limit)
    model = _load_models(config, pretrained, collector, questions)
    out = _claim(config.out)
    with guest.settings_kept():
        attempts = collector.attempt(model, questions, range(len(questions)), f"{config.seed}/eval", config.samples)
    run_folder.append(out, sample_rows(attempts, 0, "eval"))
    note(f"the completions are in {out}")

    figures = summarise(attempts)
    by_check = check_is_a_reward(config.reward)
    if config.json:
        if "accuracy" in figures and not by_check:
            note(f"accuracy, mean@k, pass@k, maj@k and worst@k come from the {NOT_A_REWARD}.")
        print(json.dumps(figures))
        return
    if config.env:
        for attempt in attempts if config.eval_problems else attempts[:_SHOWN]:
            print(turn_by_turn(attempt) + "\n")
    print(f"{describe_size(attempts)}: {describe(figures, by_check=by_check)}")
    if not by_check:
        _print_at_k(figures, "best", ".3f")
    for kind in ("pass", "maj", "worst"):
        _print_at_k(figures, kind, ".1%", label="" if by_check else f"{NOT_A_REWARD}: ")
    if by_check:
        _print_at_k(figures, "best", ".3f")


def _print_at_k(figures: dict[str, float], kind: str, form: str, label: str = "") -> None:
    names = [name for name in figures if name.startswith(f"{kind}@") and "/" not in name]
    if len(names) > 1:  # k = 1 alone only repeats the mean
        print(label + ", ".join(f"{name} {figures[name]:{form}}{uncertainty(figures, name)}" for name in names))


def _claim(given: str | None) -> Path:
    """Before the sampling, so that none of it is lost to a bad path."""
    path = Path(given).expanduser() if given else run_folder.fresh("eval") / "samples.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or (path.is_file() and path.stat().st_size):
            raise UserError(f"--out {path} exists already. Give a new file.")
        path.touch()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path
