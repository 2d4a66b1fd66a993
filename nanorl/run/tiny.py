"""The default model: a tiny Llama that reads bytes, made on the spot and taught a little by SFT.

RL can only reinforce what a model sometimes does. The warm-up stops as soon as it is right about one time in
five, long before it has mastered the task, and leaves the rest to RL.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch

from nanorl.collect import numbered, stream
from nanorl.data.problems import Problem
from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses import Algorithm
from nanorl.losses.sft import SFT
from nanorl.pretrained import Chat, Pretrained, layout
from nanorl.rollouts import Episode, Rollouts
from nanorl.support.console import warn
from nanorl.support.files import write_json
from nanorl.tasks import catalog
from nanorl.tasks.demonstrations import Imitation
from nanorl.tools.toolbox import Toolbox

_STOP = "<|end|>"
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
    "rope_theta": 100.0,  # texts are short, so even the slow pairs should turn
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_WARM_UP_ROWS = 64
_WARM_UP_TOKENS = 2_000_000  # where it gives up on a task that is beyond it


def defaults(algorithm: Algorithm, task: str | None) -> dict[str, Any]:
    """A model this small wants larger batches and far larger steps than a pretrained one."""
    shared: dict[str, Any] = {"micro_batch_tokens": 16384, "eval_problems": 1000, "eval_greedy": True}
    shared |= {"steps": 230, "lr_decay": "linear", "warmup_steps": 10, "adam_beta2": 0.99, "weight_decay": 0.3}
    if algorithm.scalar_head:  # a reward model starts from random weights, since it will never write
        shared["start_accuracy"] = 0.0
    if algorithm.source != "samples":
        return shared | {"lr": 2e-3, "prompts_per_step": 64}
    entry = catalog.entry(task)
    if entry.tiny_defaults:
        needs_groups = algorithm.compares_in_group or algorithm.whole_groups or algorithm.keep
        for_critic = entry.tiny_critic_defaults if algorithm.critic and not needs_groups else {}
        return shared | entry.tiny_defaults | for_critic
    if algorithm.teacher:  # distillation needs no groups, so each sample gets its own prompt
        return shared | {"lr": 1e-3, "group_size": 1, "prompts_per_step": 256}
    # Many prompts teach more than large groups do. A critic and refills each double the cost of one.
    prompts = 64 if algorithm.critic or algorithm.keep else 128
    return shared | {"lr": 1e-3, "group_size": 4, "prompts_per_step": prompts}


def is_tiny(model: Pretrained) -> bool:
    return any(model.arch == layout.architecture(_config(entry)) for entry in catalog.TASKS.values())


def _config(entry: catalog.BuiltInTask) -> dict[str, Any]:
    return _CONFIG | entry.tiny_config | {"vocab_size": 257 + len(entry.tiny_phrases)}  # bytes, EOS and phrases


def create(folder: Path, task: str | None = None) -> Pretrained:
    """The config and the tokenizer. `warm_up` makes the weights."""
    entry = catalog.entry(task)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_STOP])
    tokenizer.add_tokens(list(entry.tiny_phrases))
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _STOP})
    write_json(folder / "config.json", _config(entry))
    return Pretrained(folder)


def demonstrations(problems: Sequence[Problem], chat: Chat, toolbox: Toolbox | None = None) -> list[list[Episode]]:
    """For the warm-up: those problems that have a prompt, and a completion or a gold answer to imitate."""
    imitation = Imitation(chat, toolbox)
    posed = [problem for problem in problems if problem.prompt and not problem.document]
    examples = [example for problem in posed for example in imitation.examples(problem, imitation.trained(problem))]
    return [list(example.given) for example in examples]


def warm_up(
    blank: Pretrained,
    examples: Sequence[list[Episode]],
    accuracy: float,
    seed: int,
    folder: Path,
    fixed_steps: int | None = None,
) -> int:
    """Train, on this process alone, and save to `folder`. Returns the steps taken."""
    cpu = torch.device("cpu")
    weights = _random_weights(blank, seed)
    # With a slow ramp and strong decay it finds the rule for the last digit early. Without them it may get its
    # one in five by guessing nearby numbers, and RL then stalls.
    learner = Learner(blank.arch, weights.__getitem__, cpu, lr=6e-3, weight_decay=0.5, betas=(0.9, 0.99))
    trainer = Trainer(SFT, Hyperparameters(micro_batch_tokens=16384), learner)
    steps, tokens, reached = 0, 0, 0.0
    by_task = {group[0].log.get("task", ""): 0.0 for group in examples}  # the accuracy of each, if there are several
    while examples and accuracy and (tokens < _WARM_UP_TOKENS if fixed_steps is None else steps < fixed_steps):
        places = range(steps * _WARM_UP_ROWS, (steps + 1) * _WARM_UP_ROWS)
        batch = Rollouts.of(numbered(stream(examples, f"{seed}/warm-up", places), places), cpu)
        if fixed_steps is None:  # a task that is far enough waits for the others. Rows without a score are not trained.
            waits = torch.tensor([by_task[task] >= accuracy for task in batch.task], device=cpu)
            batch = replace(batch, score=batch.score.masked_fill(waits, torch.nan))
        ramp_down = 3 * (1 - steps / fixed_steps) if fixed_steps else 1.0
        learner.lr = learner.peak_lr * min(1.0, (steps + 1) / 100, ramp_down)
        [[update]] = trainer.step(batch)
        # The chance of sampling a demonstration exactly is the accuracy, and costs nothing to read off.
        chances = update.logp.sum(-1).exp()  # [rows]
        by_task |= {task: float(chances[update.batch.task == task].mean()) for task in set(batch.task)}
        reached = min(by_task.values())
        if reached >= accuracy and fixed_steps is None:
            break  # that was measured before this step, so `weights` are the ones to keep
        weights = {name: parameter.detach().clone() for name, parameter in learner.master.named_parameters()}
        steps += 1
        tokens += int(batch.length.sum())
    blank.save(folder, weights.__getitem__)
    if reached < accuracy and fixed_steps is None:
        warn("this task is beyond the tiny model, which will learn little. Use a pretrained --model.")
    return steps


def _random_weights(blank: Pretrained, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator("cpu").manual_seed(seed)
    weights = {}
    for name, shape in blank.shapes.items():
        if len(shape) == 1:  # a norm
            weights[name] = torch.ones(shape, device="cpu")
        else:
            weights[name] = 0.1 * torch.randn(shape, generator=generator, device="cpu")
    return weights
