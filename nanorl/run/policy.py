"""nanorl.load: a model with its tokenizer, to talk to or to train in a loop of your own."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from nanorl.collect import Group, play_and_score
from nanorl.data.cells import Row
from nanorl.data.problems import Split
from nanorl.data.python_rows import as_row
from nanorl.data.reader import as_problems, numbered
from nanorl.data.settings import TaskSettings
from nanorl.drawing import Sampling
from nanorl.engine import parallel
from nanorl.engine.placement import build, has_adapters, whole_weight
from nanorl.learner import Learner
from nanorl.lora import LoRA
from nanorl.model import Transformer
from nanorl.pretrained import Chat, Pretrained, open_model
from nanorl.pretrained.adapter import Adapter
from nanorl.rollouts import Episode
from nanorl.run import hardware, tiny
from nanorl.run.assembly import Assembly, assemble, load_work
from nanorl.run.hardware import Dtype
from nanorl.run.models import with_scalar_head
from nanorl.run.prompting import Inheritance
from nanorl.support.clock import Clock
from nanorl.support.console import UserError, brief
from nanorl.support.settings import checked, path_text, setting, typed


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

    def sampling(self, default_new_tokens: int = 0) -> Sampling:
        new_tokens = self.max_new_tokens or default_new_tokens
        return Sampling(max_new_tokens=new_tokens, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class Policy:
    """A language model and its tokenizer. `nanorl.load` and `nanorl.tiny_model` make one."""

    def __init__(self, pretrained: Pretrained, model: Transformer, inheritance: Inheritance | None = None) -> None:
        self.model = model
        self.tokenizer: Chat = pretrained.tokenizer
        self.pretrained = pretrained
        self.inheritance = inheritance or Inheritance()
        self.saved_settings = self.inheritance.settings  # `make_source` records here how the model is trained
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
        `temperature`, `max_new_tokens`, `seed`, `raw`, `system_prompt` and `tools`. By default, the model is
        prompted as it was in its training.
        """
        rows = _prompt_rows(prompts)
        inherited = self.inheritance.prompting(settings, columns={name for row in rows for name in row})
        chosen = GenerateSettings(**inherited, **checked(GenerateSettings, settings))
        if not rows:
            return []
        problems = []
        for _, alike in itertools.groupby(numbered(rows, "prompts"), key=_columns_of):  # they need not share columns
            problems += as_problems(list(alike), "prompts", chosen)
        work = load_work(chosen, Split(problems, []), reward=None)
        assembly = assemble(
            work,
            self.pretrained,
            self.device,
            chosen.sampling(),
            dtype=self.dtype,
            max_prompt_tokens=None,
            sampler_rows=chosen.sampler_rows,
        )
        with hardware.out_of_memory_says("Lower sampler_rows or max_new_tokens."):
            return [episode.log["completion"] for episode in answers(self._merged(), assembly, chosen)]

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
        """Write a new folder in the Hugging Face layout, in float32. Adapters are merged in, and are in adapter/."""
        path = Path(folder).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists already, and is not empty. Give a new folder.")
        pretrained = self.pretrained.with_settings(self.saved_settings)
        pretrained.save(path.resolve(), self._weight)
        if self._learner and self._learner.lora and has_adapters(self.model):
            self._save_adapter(pretrained, self._learner, self._learner.lora, path.resolve())
        return path

    def _save_adapter(self, base: Pretrained, learner: Learner, lora: LoRA, folder: Path) -> None:
        """Its base model goes to start/, unless the folder that was loaded still holds that, and is there to stay."""

        def frozen(name: str) -> torch.Tensor:
            return parallel.whole(self.model.get_parameter(name), self.dtype, self.device).cpu()

        will_stay = not (self.inheritance.run or tiny.is_tiny(base))
        if not (will_stay and all(torch.equal(frozen(name), base.weight(name).to(self.dtype)) for name in base.shapes)):
            self.pretrained.save(folder / "start", frozen, self.dtype)
            base = Pretrained(folder / "start").with_settings(base.settings)
        trained = {name: parallel.whole(x, torch.float32, self.device).cpu() for name, x in learner.trained().items()}
        base.with_adapter(Adapter.of(base.arch, lora, trained)).save_adapter(folder / "adapter")

    def _weight(self, name: str) -> torch.Tensor:
        """In bf16, the learner's master weights hold updates that the model's own have rounded away."""
        model = self._learner.master if self._learner and self._learner.model is self.model else self.model
        return whole_weight(model, name, torch.promote_types(self.dtype, torch.float32), self.device)

    def _merged(self) -> Transformer:
        return build(self.model.arch, self._weight, self.device, self.dtype) if has_adapters(self.model) else self.model


def load(model: str | os.PathLike[str], *, dtype: Dtype = "float32", device: str = "auto") -> Policy:
    """Whatever --model takes: a hub name, or the folder of a model, an adapter, a run or a checkpoint."""
    model = path_text("model", model)
    pretrained, inheritance = open_model(model), Inheritance.of(model)
    where = hardware.choose_device(str(device), pretrained.arch)
    name = typed("dtype", str(dtype).removeprefix("torch."), Dtype)
    # auto avoids float16 here, since a loop with a plain loss.backward() would lose its small gradients.
    precision = hardware.choose_dtype(name, pretrained, where, may_be_float16=False)
    with hardware.out_of_memory_says('Try dtype="bfloat16", or a smaller model.'):
        return Policy(pretrained, pretrained.load(precision, where), inheritance)


def answers(model: Transformer, assembly: Assembly, settings: GenerateSettings) -> list[Episode]:
    """This process alone answers every prompt. The first gets the seed itself, whatever prompts follow it."""
    seeds = [f"{settings.seed}/{number}" if number else str(settings.seed) for number in range(len(assembly.task))]
    groups = [Group(number, number, env_seed=0, sampler_seed=seed) for number, seed in enumerate(seeds)]
    return play_and_score(model, assembly.task, groups, settings.samples, assembly.sampling, 0, Clock())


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
