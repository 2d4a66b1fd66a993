"""Environments in text: a question, a question with tools, and a game with Gymnasium's interface.

The user's code reads a decoded copy of each action. The episode keeps the tokens as they were sampled.
"""

import copy
import math
import numbers
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from nanorl.data.cells import size_of
from nanorl.data.messages import text_or_messages
from nanorl.data.problems import Problem
from nanorl.data.settings import TaskSettings
from nanorl.env import OneTurn, Step
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, Prompt, as_answer, as_messages, map_strings
from nanorl.rollouts import MAX_REWARD, Episode
from nanorl.support.console import brief
from nanorl.tasks.hosting import Host, Maker
from nanorl.tasks.reward_arguments import accepted, own_copy, taken
from nanorl.tools.functions import Call, methods_of
from nanorl.tools.toolbox import LONGEST_TOKEN, Toolbox

_LARGEST_LOGGED = 1e300  # a mean of larger numbers might overflow


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What all the episodes of a task share."""

    chat: Chat
    settings: TaskSettings
    context: int  # the longest text that the model reads
    max_new_tokens: int
    toolbox: Toolbox | None = None
    maker: Maker | None = None  # of the user's game, or of tools with state


class TextEnv(OneTurn):
    """A question. What happens goes into `log`, which becomes the episode's line of samples.jsonl."""

    host: Host | None = None  # of the user's object for this episode

    def __init__(self, rules: Rules, problem: Problem, prompt: list[int]) -> None:
        super().__init__(prompt, rules.chat.stop_ids)
        self.rules = rules
        self.max_new_tokens = rules.max_new_tokens
        self.problem = problem
        self.log: dict[str, Any] = {"prompt": problem.prompt}

    def messages(self, episode: Episode) -> list[Message] | None:
        """The completion as several messages, if it has that form."""
        return None

    def own_reward(self) -> Any:
        """What the user's object pays for the whole episode."""
        return None

    def _encode(self, host: Host, prompt: Prompt) -> list[int]:
        """For a prompt that the user's object has written."""
        rules = self.rules
        if (size := size_of(prompt, f"the prompt of {host.name}")) > LONGEST_TOKEN * rules.context:
            raise host.error(f"the prompt has {size:,} characters, and the model reads {rules.context:,} tokens")
        prompt = self.log["prompt"] = map_strings(prompt, _encodable)
        ids = self.problem.own_chat(rules.chat).encode_prompt(self.problem.after_history(prompt)) if prompt else []
        if not ids:
            raise host.error("there is no prompt. Return one from reset, or give --data with prompts")
        if len(ids) + rules.max_new_tokens > rules.context:
            raise host.error(
                f"the prompt has {len(ids):,} tokens, and the model reads {rules.context:,}, so "
                f"--max-new-tokens {rules.max_new_tokens:,} does not fit"
            )
        return ids


class ToolUse(TextEnv):
    """A question with tools. A tool call ends the turn too, and the tool's reply is the next observation."""

    def __init__(self, rules: Rules, problem: Problem, prompt: list[int]) -> None:
        super().__init__(rules, problem, prompt)
        assert rules.toolbox
        self.toolbox = rules.toolbox
        self.slow = self.toolbox.is_slow
        self.tokens_left = rules.max_new_tokens
        self.turn = 0
        self.calls: list[Call] = []  # those that were run, with their results
        self.log |= {"calls": [], "time/tools": 0.0}

    def ends_turn(self, action: list[int]) -> bool:
        has_call = bool(self.toolbox.calls_in(action))
        self.slow = has_call and self.toolbox.is_slow  # a final answer has nothing to wait for
        return has_call or super().ends_turn(action)

    def step(self, action: list[int]) -> Step:
        self.turn += 1
        self.tokens_left -= len(action)
        calls = self.toolbox.calls_in(action)
        if not calls:  # this was the final answer
            return Step(terminated=True)
        if self.turn >= self.toolbox.max_turns or self.tokens_left < 2:
            return Step(truncated=True)
        results, reply = self.toolbox.run(calls, self.turn, self.tokens_left)
        self._record(results)
        self.tokens_left -= len(reply)
        if not reply or self.tokens_left < 1:  # there is nothing to read, or no room to answer afterwards
            return Step(truncated=True)
        return Step(observation=reply)

    def _record(self, calls: list[Call]) -> None:
        self.calls += calls
        for call in calls:
            line = call._asdict()
            self.log["time/tools"] += line.pop("seconds")
            self.log["calls"].append(line)

    def messages(self, episode: Episode) -> list[Message] | None:
        return self.toolbox.messages(episode, self.calls) if self.calls else None


class ToolsWithState(ToolUse):
    """The tools are the methods of an object, as in TRL's `environment_factory`. Each episode has its own."""

    host: Host

    def __init__(self, rules: Rules, problem: Problem, maker: Maker, seed: int) -> None:
        super().__init__(rules, problem, prompt=[])
        self.toolbox = copy.copy(self.toolbox)
        self.host = Host(maker, problem, seed)
        self.log["seed"] = seed

    def reset(self) -> list[int]:
        """What the object's `reset` returns is added to the end of the row's prompt."""
        host, problem, instance = self.host, self.problem, self.host.open()
        row = problem.row or {}
        if problem.prompt and not row:  # a built-in task has no file
            row = {"prompt": problem.prompt, "answer": problem.answer}
        added = host.call("reset", partial(instance.reset, **own_copy(accepted(instance.reset, row))))
        if not isinstance(added, str | None):
            raise host.error(
                f"reset must return text or None, and not {brief(added)}. For Gymnasium's shape, use --env"
            )
        methods = {name: host.in_its_thread(method) for name, method in methods_of(instance).items()}
        self.toolbox.tools = {**self.toolbox.tools, **methods}
        return self._encode(host, _extended(problem.prompt, added or ""))

    def own_reward(self) -> Any:
        return self.host.call("get_reward", self.host.instance.get_reward)


class Game(TextEnv):
    """The user's object has Gymnasium's interface, in text. Each turn ends with an EOS token."""

    host: Host
    slow = True  # any game may turn out to be slow; `ends_turn` puts in what has been measured

    def __init__(self, rules: Rules, problem: Problem, maker: Maker, seed: int) -> None:
        super().__init__(rules, problem, prompt=[])
        self.host = Host(maker, problem, seed)
        self.log["seed"] = seed
        self.log |= {"turns": [], "info": {}}

    def reset(self) -> list[int]:
        host, game = self.host, self.host.open()
        if not all(callable(getattr(game, method, None)) for method in ("reset", "step")):
            raise host.error(f"{brief(game)} needs the methods reset and step. See docs/environments.md")
        arguments = accepted(game.reset, {"seed": host.seed})
        if not arguments:
            host.maker.warn_once("seed", f"reset of {host.maker.name} takes no seed, so a group's problems may differ.")
        if self.problem.row is not None:
            if not taken(game.reset, ["options"]):
                raise host.error("each row of --data goes to reset as `options`, which it does not take")
            arguments["options"] = own_copy(self.problem.row)

        result = host.call("reset", partial(game.reset, **arguments))
        observation, info = self._unpacked("reset", result, "observation, info")
        if isinstance(observation, list):
            observation = text_or_messages(observation, host.name)
        if isinstance(observation, str):
            observation = _framed(observation, info)
        elif observation and isinstance(observation, list):
            observation = [*observation[:-1], observation[-1] | {"content": _framed(observation[-1]["content"], info)}]
        if not observation or not isinstance(observation, str | list):
            raise host.error(f"the first observation must be some text, or messages, and not {brief(observation)}")
        return self._encode(host, observation)

    def ends_turn(self, action: list[int]) -> bool:
        self.slow = self.host.maker.is_slow
        return super().ends_turn(action)

    def step(self, action: list[int]) -> Step:
        chat, turns = self.rules.chat, self.log["turns"]
        text = chat.text(action)
        observation, reward, terminated, truncated = self._checked_step(text)
        turns.append({"action": text, "observation": observation, "reward": reward})
        if terminated or truncated or len(turns) == self.rules.settings.max_turns:
            return Step(reward=reward, terminated=terminated, truncated=not terminated)
        return Step(observation=chat.encode_observation(observation), reward=reward)

    def _checked_step(self, action: str) -> tuple[str, float, bool, bool]:
        host, began = self.host, time.perf_counter()
        result = host.call("step", lambda: host.instance.step(action))
        host.maker.note_step(time.perf_counter() - began)
        names = "observation, reward, terminated, truncated, info"
        observation, reward, terminated, truncated, info = self._unpacked("step", result, names)
        if not (_is_number(reward) and abs(reward) < MAX_REWARD):
            raise host.error(f"a reward must be a finite number, and not {brief(reward)}. Stay within ±{MAX_REWARD:g}")
        if not all(_is_number(flag) and flag in (0, 1) for flag in (terminated, truncated)):
            raise host.error(f"terminated and truncated must be true or false, and not {brief(result[2:4])}")
        if observation is None and (terminated or truncated):  # nobody will read it
            observation = ""
        if not isinstance(observation, str):
            raise host.error(f"an observation must be text, and not {brief(observation)}")
        observation, longest = _framed(observation, info), LONGEST_TOKEN * self.rules.max_new_tokens
        if len(observation) > longest:  # the episode is cut off before the model reads this far
            observation = observation[:longest] + "..."
        return _encodable(observation), float(reward), bool(terminated), bool(truncated)

    def _unpacked(self, method: str, result: Any, names: str) -> tuple[Any, ...]:
        """The last value of each number in `info` is logged, and so is the start of each text."""
        is_whole = isinstance(result, tuple | list) and len(result) == len(names.split())
        if not (is_whole and isinstance(result[-1], Mapping)):
            raise self.host.error(f"{method} must return ({names}), where info is a dict. It returned {brief(result)}")
        for name, value in result[-1].items():
            if _is_number(value) and abs(value) < _LARGEST_LOGGED:
                self.log["info"][str(name)] = float(value)
            elif isinstance(value, str) and name not in ("prefix", "suffix"):  # those are in the observation
                self.log.setdefault("extras", {})[f"info {name}"] = value[:200]
        return tuple(result)

    def messages(self, episode: Episode) -> list[Message] | None:
        chat = []
        for turn in self.log["turns"]:
            chat += [as_answer(turn["action"]), *as_messages(turn["observation"])]
        return chat[:-1]  # like any completion, it ends with the model's message

    def own_reward(self) -> float:
        return math.fsum(turn["reward"] for turn in self.log["turns"])


def turn_count(log: dict[str, Any]) -> int:
    """The policy's turns in an episode."""
    if "turns" in log:
        return len(log["turns"])
    return 1 + (log["calls"][-1]["turn"] if log.get("calls") else 0)


def _extended(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    *earlier, last = prompt
    return [*earlier, last | {"content": last["content"] + text}]


def _framed(observation: str, info: Mapping[str, Any]) -> str:
    """The games of the GEM library keep a part of what the player must see, such as the board, in `info`."""
    prefix, suffix = (text if isinstance(text := info.get(key), str) else "" for key in ("prefix", "suffix"))
    parts = [prefix, observation.removeprefix(prefix).removesuffix(suffix), suffix]  # a wrapper may have added them
    return "\n".join(filter(None, parts))


def _encodable(text: str) -> str:
    """With "?" for each half of a surrogate pair, which cannot be tokenized."""
    return text.encode(errors="replace").decode()


def _is_number(value: Any) -> bool:
    """Python's, numpy's or torch's."""
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, (int, float, numbers.Real))
