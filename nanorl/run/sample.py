"""nanorl sample: continue a prompt, chat, or evaluate a model on held-out problems."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanorl.data.problems import Problem, Split
from nanorl.data.reader import restyled
from nanorl.model import Transformer
from nanorl.pretrained import Chat
from nanorl.report.headline import NOT_A_REWARD, check_is_a_reward, uncertainty
from nanorl.report.samples import sample_rows
from nanorl.rollouts import Episode
from nanorl.run import hardware
from nanorl.run.assembly import Assembly, load_work
from nanorl.run.conversation import Conversation
from nanorl.run.display import describe, describe_size, turn_by_turn
from nanorl.run.evaluate import EvaluateSettings, load_and_assemble, measure, prepare
from nanorl.run.measure import fitting_task
from nanorl.run.policy import answers
from nanorl.run.prompting import Inheritance, announce
from nanorl.storage import run_folder
from nanorl.support.console import TrainingStopped, UserError, note, printable, say
from nanorl.support.given import given
from nanorl.support.settings import path_text, setting
from nanorl.tools.functions import tool_class

_SHOWN = 3  # the episodes of a game that are printed, without --eval-problems


@dataclass(frozen=True, kw_only=True)
class SampleConfig(EvaluateSettings):
    """Continue a prompt, or with --task, --data or --env, evaluate a model."""

    prompt: str | None = setting(None, "the text to answer")
    chat: bool = setting(False, "hold a conversation: each line that you type or pipe in is a question")
    model: str | None = setting(
        None,
        "a hub name with an optional @revision, or a folder: a model, an adapter, a run or a checkpoint",
        path_text,
    )
    json: bool = setting(False, "print JSON: an object for each completion, or one for an evaluation")
    out: str | None = setting(
        None, "the file for an evaluation's completions; without it, a fresh one under runs/", path_text
    )


def sample(config: SampleConfig) -> None:
    if not config.model:
        raise UserError("give --model: a hub name, a model folder or a run folder.")
    has_prompt = config.prompt is not None or config.chat
    names_a_prompting = has_prompt and config.task and config.task in Inheritance.of(config.model).tasks
    task = None if names_a_prompting else config.task
    has_problems = task or config.data or config.env or (not has_prompt and tool_class(config.tools))
    if has_prompt == bool(has_problems):
        raise UserError("give either a prompt to continue or --chat, or --task, --data or --env to evaluate on.")
    with hardware.out_of_memory_says("Lower --sampler-rows or --max-new-tokens, or try --dtype bfloat16."):
        if has_prompt:
            _continue(config, config.model)
        else:
            _evaluate(config, config.model)


def _continue(config: SampleConfig, name: str) -> None:
    inherited = fitting_task(Inheritance.of(name), given(config)).prompting(given(config), columns={"prompt"})
    announce(name, inherited)
    config = replace(config, **inherited)
    # Python passes on the bytes that the locale could not decode as lone surrogates.
    text = (config.prompt or "").encode(errors="surrogateescape").decode(errors="replace")
    problem = restyled(Problem("?" if config.chat else text), config)  # a stand-in shows mistakes before anyone types
    work = load_work(config, Split([problem], []), config.reward or None)
    model, assembly = load_and_assemble(config, name, work, config.sampling(), max_prompt_tokens=None)
    if config.chat:
        Conversation(assembly, config, lambda turn, seed: _answer(model, turn, replace(config, seed=seed))).hold(text)
    else:
        _answer(model, assembly, config)


def _answer(model: Transformer, assembly: Assembly, config: SampleConfig) -> Episode:
    """Print the completions of the one prompt. Returns the first, which with a reward is the best."""
    streamer = _Streamer(assembly.task.rules.chat)
    if not config.json and not config.reward:
        assembly = replace(assembly, sampling=replace(assembly.sampling, on_token=streamer))
    episodes = answers(model, assembly, config)

    if config.reward:  # best-of-N
        assembly.task.charge_cut_off(episodes)
        episodes.sort(key=lambda episode: math.inf if episode.log["reward"] is None else -episode.log["reward"])
        if assembly.work.rewards.models:  # it has not judged the cut-off ones, whatever their fixed score is
            episodes.sort(key=lambda episode: not episode.finished)
    if config.json:
        for episode in episodes:
            print(json.dumps(_as_json(episode, with_reward=bool(config.reward))), flush=True)
        return episodes[0]
    shown = episodes[:1] if config.reward else episodes
    text = "\n---\n".join(episode.log["completion"] for episode in shown)
    print(printable(text[streamer.shown :]), flush=True)
    return episodes[0]


def _as_json(episode: Episode, with_reward: bool) -> dict[str, Any]:
    log = episode.log
    row = {"text": log["completion"], "tokens": episode.completion, "logprobs": episode.logp}
    row["finished"] = episode.finished
    if with_reward:
        row["reward"] = log["reward"]
    if "calls" in log:
        row["acted"] = episode.acted
    return row


class _Streamer:
    """Prints the first completion as it grows. The others are sampled beside it, and printed afterwards."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self.shown = chat, 0
        self.first: Episode | None = None

    def __call__(self, episode: Episode) -> None:
        self.first = self.first or episode
        if episode is self.first:
            text = self.chat.text(episode.completion, episode.told).rstrip("\ufffd")  # a character may span tokens
            print(printable(text[self.shown :]), end="", flush=True)
            self.shown = max(self.shown, len(text))


def _evaluate(config: SampleConfig, name: str) -> None:
    show_all = "eval_problems" in given(config)
    model, assembly, config = prepare(name, config)
    out = _claim(config.out)
    figures, episodes = measure(model, assembly, config)
    _print_figures(config, figures, episodes, show_all)
    try:
        run_folder.append(out, sample_rows(episodes, 0, "eval"))
    except OSError as error:
        raise TrainingStopped(f"cannot write the completions to {out}: {error.strerror}. Make room there.") from None
    note(f"the completions are in {out}")


def _print_figures(config: SampleConfig, figures: dict[str, float], episodes: list[Episode], show_all: bool) -> None:
    by_check = check_is_a_reward(config.reward)
    if config.json:
        if "accuracy" in figures and not by_check:
            note(f"accuracy, mean@k, pass@k, maj@k and worst@k come from the {NOT_A_REWARD}.")
        print(json.dumps(figures))
        return
    if config.env:
        for episode in episodes if show_all else episodes[:_SHOWN]:
            print(turn_by_turn(episode) + "\n")
    say(f"{describe_size(episodes)}: {describe(figures, by_check=by_check)}")
    for name in dict.fromkeys(episode.log["task"] for episode in episodes if "task" in episode.log):
        say(f"  {name}: {describe(figures, f'tasks/{name}/', by_check)}")
    if not by_check:
        _print_at_k(figures, "best", ".3f")
    for kind in ("pass", "maj", "worst"):
        _print_at_k(figures, kind, ".1%", label="" if by_check else f"{NOT_A_REWARD}: ")
    if by_check:
        _print_at_k(figures, "best", ".3f")


def _print_at_k(figures: dict[str, float], kind: str, form: str, label: str = "") -> None:
    names = [name for name in figures if name.startswith(f"{kind}@") and "/" not in name]
    if len(names) > 1:  # k = 1 alone only repeats the mean
        say(label + ", ".join(f"{name} {figures[name]:{form}}{uncertainty(figures, name)}" for name in names))


def _claim(name: str | None) -> Path:
    """Before the sampling, so that none of it is lost to a bad path."""
    path = Path(name).expanduser() if name else run_folder.fresh("eval") / "samples.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or (path.is_file() and path.stat().st_size):
            raise UserError(f"--out {path} exists already. Give a new file.")
        path.touch()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path
