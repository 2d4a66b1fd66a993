"""nanorl.load: a model with its tokenizer, to talk to or to train in a loop of your own."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from nanorl.collect import Collector, Question
from nanorl.data.cells import Row
from nanorl.data.problems import Problem
from nanorl.data.python_rows import as_row
from nanorl.data.reader import as_problems, numbered
from nanorl.data.settings import TaskSettings
from nanorl.engine.placement import build, has_adapters, whole_weight
from nanorl.learner import Learner
from nanorl.model import Transformer
from nanorl.pretrained import Pretrained, Tokenizer, open_model
from nanorl.run import hardware, setup
from nanorl.run.hardware import Dtype
from nanorl.run.models import with_scalar_head
from nanorl.sampler import Sampling
from nanorl.support.console import UserError, brief
from nanorl.support.settings import checked, path_text, setting, typed
from nanorl.tasks.questions import encode
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import load_tools


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(TaskSettings):
    """Those of `Policy.generate`. sample.py has them as flags."""

    temperature: float = setting(1.0, "0 is greedy", least=0)
    top_k: int = setting(0, "draw from only the k likeliest tokens; 0 is off", least=0)
    top_p: float = setting(1.0, "draw from only the likeliest tokens that make up this share", above=0, most=1)
    max_new_tokens: int | None = setting(None, "the longest completion; without it, the task's or 256", least=1)
    samples: int = setting(1, "completions of each prompt", least=1)
    seed: int = setting(0, "decides every sample", least=0)
    sampler_rows: int | None = setting(None, "rows sampled at once; without it, what fits", least=1)

    def sampling(self, max_new_tokens: int) -> Sampling:
        return Sampling(max_new_tokens=max_new_tokens, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class Policy:
    """A language model and its tokenizer. `nanorl.load` and `nanorl.tiny_model` make one."""

    def __init__(self, pretrained: Pretrained, model: Transformer) -> None:
        self.model = model
        self.tokenizer: Tokenizer = pretrained.tokenizer
        self._pretrained = pretrained
        self._learner: Learner | None = None

    def __getattr__(self, name: str) -> NoReturn:
        hint = " Where a model is needed, give policy.model." if name in ("arch", "norm", "parameters") else ""
        raise AttributeError(f"a Policy has no {name!r}.{hint}")

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.norm.weight.dtype

    def generate(self, prompts: Iterable[Any], **settings: Any) -> list[str]:
        """One completion of each prompt, in order; with `samples=n`, n of each.

        A prompt is a string, a list of messages, or a row of data. The settings are sample.py's flags, such as
        `temperature`, `max_new_tokens`, `seed`, `raw`, `system_prompt` and `tools`.
        """
        chosen = GenerateSettings(**checked(GenerateSettings, settings))
        rows = _prompt_rows(prompts)
        if not rows:
            return []
        problems = []
        for _, alike in itertools.groupby(numbered(rows, "prompts"), key=_columns_of):  # they need not share columns
            problems += as_problems(list(alike), "prompts", chosen)
        collector, questions = pose(problems, self._pretrained, chosen, Scorer([], []))
        setup.limit_rows(collector, questions, self.model.arch, self.device, self.dtype, chosen.sampler_rows)
        # The first prompt gets the seed itself, as in sample.py.
        seeds = [f"{chosen.seed}/{number}" if number else str(chosen.seed) for number in range(len(questions))]
        with hardware.out_of_memory_says("Lower sampler_rows or max_new_tokens."), closing(collector):
            return [attempt.text for attempt in collector.sample(self._merged(), questions, seeds, chosen.samples)]

    def learner(self, lr: float, **adamw: Any) -> Learner:
        """An optimizer that trains `self.model` in place. With `lora=LoRA(rank)`, it adds adapters and trains those."""
        model = self.model
        if has_adapters(model):  # what an earlier learner has learned becomes part of the base model
            model.blocks = self._merged().blocks
            model.requires_grad_(True)
        self._learner = Learner(model.arch, self._weight, self.device, self.dtype, lr=lr, model=model, **adamw)
        return self._learner

    def critic(self, lr: float, **adamw: Any) -> Learner:
        """A critic for PPO: a copy of this model, with a scalar head of zeros."""
        arch, weights = with_scalar_head(self.model.arch, self._weight)
        return Learner(arch, weights, self.device, self.dtype, lr=lr, **adamw)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a new folder in the Hugging Face layout, in float32. Adapters are merged in."""
        path = Path(folder).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists already, and is not empty. Give a new folder.")
        self._pretrained.save(path.resolve(), self._weight)
        return path

    def _weight(self, name: str) -> torch.Tensor:
        """In bf16, the learner's master weights hold updates that the model's own have rounded away."""
        model = self._learner.master if self._learner and self._learner.model is self.model else self.model
        return whole_weight(model, name, torch.promote_types(self.dtype, torch.float32), self.device)

    def _merged(self) -> Transformer:
        return build(self.model.arch, self._weight, self.device, self.dtype) if has_adapters(self.model) else self.model


def load(model: str | os.PathLike[str], *, dtype: Dtype = "float32", device: str = "auto") -> Policy:
    """Whatever --model takes: a hub name, or the folder of a model, an adapter, a run or a checkpoint."""
    pretrained = open_model(path_text("model", model))
    where = hardware.choose_device(str(device), pretrained.arch)
    name = typed("dtype", str(dtype).removeprefix("torch."), Dtype)
    # auto avoids float16 here, since a loop with a plain loss.backward() would lose its small gradients.
    precision = hardware.choose_dtype(name, pretrained, where, may_be_float16=False)
    with hardware.out_of_memory_says('Try dtype="bfloat16", or a smaller model.'):
        return Policy(pretrained, pretrained.load(precision, where))


def pose(
    problems: Sequence[Problem], pretrained: Pretrained, settings: GenerateSettings, scorer: Scorer
) -> tuple[Collector, list[Question]]:
    """For prompts that must each get an answer. One that does not fit is an error, where training would skip it."""
    if settings.env:
        raise UserError("an environment writes its own prompts. Give it to sample.py, without a prompt.")
    collector = setup.make_collector(
        pretrained.tokenizer, settings, scorer, load_tools(settings), settings.sampling(max_new_tokens=1)
    )
    prompts = collector.tokenizer.encode_prompts([(problem.prompt, settings.raw) for problem in problems])
    if not all(prompts):
        raise UserError("a prompt is empty, and this model needs at least one token to go on from.")
    context, longest = pretrained.arch.context, max(map(len, prompts))
    new_tokens = settings.max_new_tokens or max(1, min(256, context - longest))
    if longest + new_tokens > context:
        raise UserError(
            f"the model reads {context} tokens, and the prompt has {longest}, so {new_tokens} more do not fit. "
            "Shorten it, or lower --max-new-tokens."
        )
    collector.sampling = replace(collector.sampling, max_new_tokens=new_tokens)
    questions = encode(problems, collector.tokenizer, raw=settings.raw, limit=longest)
    return collector, setup.within_vocabulary(questions, collector.tokenizer, pretrained.arch)


def _columns_of(row: Row) -> set[str]:
    _, cells = row
    return set(cells)


def _prompt_rows(prompts: Any) -> list[dict[str, Any]]:
    if isinstance(prompts, str):
        return [{"prompt": prompts}]
    if isinstance(prompts, Mapping) or hasattr(prompts, "iloc") or not isinstance(prompts, Iterable):
        raise UserError(f"generate takes a list of prompts, not {brief(prompts)}.")
    rows = [as_row(item, f"prompt {number}") for number, item in enumerate(prompts, 1)]
    if any(row.keys() == {"role", "content"} for row in rows):
        raise UserError("generate takes a list of prompts, so put one conversation in a list: generate([messages]).")
    return rows
