"""--dry-run: check everything, and show the settings, the first row, the rewards and the memory needed."""

import itertools
import json
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path

from nanorl.pretrained import Chat
from nanorl.rollouts import Episode
from nanorl.run import hardware, resuming
from nanorl.run.config import Config, values_of
from nanorl.run.plan import make_plan
from nanorl.run.saved_settings import described, python_objects
from nanorl.run.task_tables import naming_task
from nanorl.support.console import brief, say
from nanorl.support.flags import as_flags
from nanorl.support.given import given
from nanorl.support.settings import defaults_of
from nanorl.tasks.text_task import TextTask


def dry_run(config: Config) -> None:
    with ExitStack() as stack:
        plan = make_plan(config, stack)
        if config.resume:
            resuming.starting_point(config, Path(str(config.out)))
        for model in filter(None, [plan.pretrained if config.model else None, plan.teacher]):
            for name in model.shapes:  # each is there, and has its shape
                model.weight(name)
        _show_settings(plan.config)
        for name, assembly in plan.tasks.items():
            task = assembly.task if assembly.task.rows else assembly.held_out
            if name:
                say(f"\nthe task {name}: {json.dumps(described(plan.config.tasks[name]), ensure_ascii=False)}")
            with naming_task(name):
                _show_first_row(task, plan.algorithm.source)
                _try_an_answer(task)
            if toolbox := task.rules.toolbox:
                say(f"tools: {', '.join(toolbox.tools)}, in the format {type(toolbox.format).__name__.lower()}")
        say(plan.estimate.describe(hardware.capacity(plan.device), hardware.host_capacity()))


def _show_first_row(task: TextTask, source: str) -> None:
    chat, first = task.rules.chat, task.rows[0]
    if source == "samples":
        say(f"the first prompt, {len(first.prompt)} tokens:\n{chat.decode(first.prompt, special=True)}")
    elif source == "pairs":
        say(f"the first pair, {first.problem.place}. Its two texts share what is outside « and ».")
        for name, episode in zip(("chosen", "rejected"), first.given, strict=True):
            say(f"{name}, {_marked(episode, chat)}")
    else:
        say(f"the first row, {first.problem.place}. What is between « and » is trained.")
        for row in task.rows:  # a template that rewrites earlier turns makes several sequences of one row
            if row.problem.place == first.problem.place:
                say(_marked(row.given[0], chat))


def _try_an_answer(task: TextTask) -> None:
    chat, text = task.rules.chat, task.rows[0].problem.demonstration or "I do not know."
    with task.playing():
        env = task.env(0, seed=0)
        episode = Episode(env.reset(), completion=chat.encode_part(text) + chat.stop_ids[:1], finished=True)
        observation = env.step(episode.completion).observation if env.host else ()
        if observation:
            reply = chat.decode(observation, special=True)
            say(f"after the action {brief(text)}, the model reads:\n{reply}")
        task.score([env], [episode], step=0)
    for name, value in episode.log["rewards"].items():
        say(f"reward {name} gives {value} for the completion {brief(text, 200)}")


def _marked(episode: Episode, chat: Chat) -> str:
    text = chat.decode(episode.prompt, special=True)
    for acted, run in itertools.groupby(zip(episode.completion, episode.acted, strict=True), key=itemgetter(1)):
        part = chat.decode([token for token, _ in run], special=True)
        text += f"«{part}»" if acted else part
    tokens = len(episode.prompt) + len(episode.completion)
    return f"{tokens} tokens, {sum(episode.acted)} of them marked:\n{text}"


def _show_settings(config: Config) -> None:
    """As flags that give the same run. A value that the user gave may be overriding some default, so it stays."""
    values, defaults = values_of(config), defaults_of(Config)
    chosen = {} if config.resume else given(config)
    objects = python_objects(values)
    shown = {name: value for name, value in values.items() if value != defaults[name] or name in chosen}
    for name in ("prompt_template", "system_prompt", "chat_arg", "tools"):
        if name in shown and not shown[name]:  # in place of what a task, a recipe or the model has
            shown[name] = "none"
    say("settings: " + as_flags({name: shown[name] for name in shown if name not in (*objects, "tasks", "dry_run")}))
    if objects:
        say(f"from Python, and so without a flag: {', '.join(objects)}")
