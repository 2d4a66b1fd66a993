"""Notice a tool call in an action, run it, and write the reply within the limits."""

import itertools

from nanorl.data.settings import TaskSettings
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message
from nanorl.rollouts import Episode
from nanorl.tools import functions
from nanorl.tools.calculator import calculator
from nanorl.tools.formats import Template, as_tool_calls, choose_format
from nanorl.tools.functions import Call, Tools

LONGEST_TOKEN = 64  # characters, so that a huge text need not be tokenized whole


class Toolbox:
    def __init__(self, tools: Tools, chat: Chat, settings: TaskSettings) -> None:
        self.tools = tools
        self.settings = settings
        self.max_turns = settings.max_turns or 8
        self.format = choose_format(settings.tool_format, chat, tools)
        self.chat = self.format.chat  # its prompts offer the tools
        # The calculator answers at once. Without threads the batches, and with them the rounding, repeat exactly.
        self.is_slow = list(tools.values()) != [calculator]

    def calls_in(self, action: list[int]) -> list[Call]:
        """The calls that the action's last token has just completed."""
        return self.format.calls(action) if self.format.may_close(action[-1]) else []

    def run(self, calls: list[Call], turn: int, tokens_left: int) -> tuple[list[Call], list[int]]:
        """The calls with their results, and the tokens of the reply.

        Long results are cut. They leave the model half of the tokens that the reply's frame does not take.
        """
        frame = len(self.format.reply([call._replace(result="") for call in calls]))
        most = max(1, min(self.settings.tool_tokens, (tokens_left - frame) // 2 // len(calls)))
        results = []
        for call in calls:
            done = functions.run(self.tools, call, self.settings.tool_seconds)
            results.append(done._replace(turn=turn, result=self._cut(done.result, most)))
        return results, self.format.reply(results)

    def _cut(self, text: str, most_tokens: int) -> str:
        ids = self.chat.encode(text[: LONGEST_TOKEN * (most_tokens + 1)])
        if len(ids) <= most_tokens and len(text) <= LONGEST_TOKEN * most_tokens:
            return text
        mark = self.chat.encode("...")
        return self.chat.decode(ids[: max(0, most_tokens - len(mark))] + mark)

    def messages(self, episode: Episode, calls: list[Call]) -> list[Message] | None:
        """The episode as TRL shows it to a reward function, unless its format keeps it all in one message."""
        if not isinstance(self.format, Template):
            return None
        runs = itertools.groupby(zip(episode.completion, episode.acted, strict=True), key=lambda pair: pair[1])
        messages: list[Message] = []
        for turn, ids in enumerate(([token for token, _ in pairs] for acted, pairs in runs if acted), 1):
            made, text = [call for call in calls if call.turn == turn], self.chat.text(ids)
            if made:
                text = text.partition("<tool_call>")[0].rstrip() if "<tool_call>" in text else ""
            messages.append(
                {"role": "assistant", "content": text} | ({"tool_calls": as_tool_calls(made)} if made else {})
            )
            messages += [{"role": "tool", "name": call.name, "content": call.result} for call in made]
        return messages
