"""The default model: a tiny Llama that reads bytes, made on the spot and taught a little by SFT.

RL can only reinforce what a model sometimes does. The warm-up stops as soon as it is right about one time in
five, long before it has mastered the task, and leaves the rest to RL.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch

from nanorl.collect import TRAINING_SEEDS, Question, as_batch, demonstrations, stream
from nanorl.data.problems import Problem
from nanorl.hyperparameters import Hyperparameters
from nanorl.learner import Learner
from nanorl.loop import Trainer
from nanorl.losses import Algorithm
from nanorl.losses.sft import SFT
from nanorl.pretrained import Pretrained, Tokenizer, layout
from nanorl.rollouts import Episode
from nanorl.support.files import write_json
from nanorl.tasks import guess
from nanorl.tasks.demonstrations import Imitation
from nanorl.tools.toolbox import Toolbox

_STOP = "<|end|>"
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 257,  # every byte, and the stop token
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
# The game says these phrases again and again. With one token for each, its episodes are a third as long.
_GUESS_PHRASES = [guess.PROMPT, "higher", "lower"]
_GUESS_CONFIG = _CONFIG | {"vocab_size": 257 + len(_GUESS_PHRASES), "num_hidden_layers": 2, "num_attention_heads": 4}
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
    if task == "sorting":  # a long answer needs every letter right, and larger steps lose that
        shared |= {"lr": 3e-4, "prompts_per_step": 16, "steps": 100}
        if algorithm.critic and not (algorithm.compares_in_group or algorithm.whole_groups or algorithm.keep):
            shared |= {"group_size": 1, "prompts_per_step": 128}  # a critic learns more from many different prompts
        return shared
    if task == "calculator":  # it must learn to copy a sum into a call, which its accuracy would hardly show
        return shared | {"lr": 3e-4, "prompts_per_step": 16, "steps": 50, "start_steps": 600, "eval_problems": 500}
    if task == "guess":  # a longer warm-up would match its teacher, who wins 55% of the games
        shared |= {"start_steps": 550, "weight_decay": 0.0, "eval_every": 100, "max_new_tokens": 64}
        return shared | {"lr": 1e-3, "prompts_per_step": 30, "mini_batches": 1, "steps": 400}
    if algorithm.teacher:  # distillation needs no groups, so each sample gets its own prompt
        return shared | {"lr": 1e-3, "group_size": 1, "prompts_per_step": 256}
    # Many prompts teach more than large groups do. A critic and refills each double the cost of one.
    prompts = 64 if algorithm.critic or algorithm.keep else 128
    return shared | {"lr": 1e-3, "group_size": 4, "prompts_per_step": prompts}


def is_tiny(model: Pretrained) -> bool:
    return model.arch in (layout.architecture(_CONFIG), layout.architecture(_GUESS_CONFIG))


def create(folder: Path, task: str | None = None) -> Pretrained:
    """The config and the tokenizer. `warm_up` makes the weights."""
    config, phrases = (_GUESS_CONFIG, _GUESS_PHRASES) if task == "guess" else (_CONFIG, [])
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_STOP])
    tokenizer.add_tokens(phrases)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _STOP})
    write_json(folder / "config.json", config)
    return Pretrained(folder)


def with_demonstrations(
    questions: Sequence[Question], tokenizer: Tokenizer, toolbox: Toolbox | None = None
) -> list[Question]:
    """Those of the questions that have a completion or a gold answer for the warm-up to imitate."""
    imitation = Imitation(tokenizer, toolbox)
    problems = [question.problem for question in questions if not question.problem.document]
    return [example for problem in problems for example in imitation.examples(problem)]


def games_of_guess(tokenizer: Tokenizer) -> list[Question]:
    """Games of the player who guesses at random, as demonstrations."""
    encode = functools.cache(tokenizer.encode)
    questions = []
    for seed in TRAINING_SEEDS[:20_000]:
        prompt, *texts = guess.random_play(seed)
        episode = Episode(encode(prompt))
        for turn, text in enumerate(texts):
            if turn % 2:
                episode.append_observation(encode(text))
            else:
                for token in encode(text) + tokenizer.stop_ids[:1]:
                    episode.append_action(token, 0.0)
        questions.append(Question(Problem(prompt), episode.prompt, episode.completion, told=episode.told))
    return questions


def warm_up(
    blank: Pretrained,
    questions: Sequence[Question],
    accuracy: float,
    seed: int,
    folder: Path,
    fixed_steps: int | None = None,
) -> tuple[int, float]:
    """Train, on this process alone, and save to `folder`. Returns the steps taken and the accuracy reached."""
    cpu = torch.device("cpu")
    weights = _random_weights(blank, seed)
    # With a slow ramp and strong decay it finds the rule for the last digit early. Without them it may get its
    # one in five by guessing nearby numbers, and RL then stalls.
    learner = Learner(blank.arch, weights.__getitem__, cpu, lr=6e-3, weight_decay=0.5, betas=(0.9, 0.99))
    trainer = Trainer(SFT, Hyperparameters(micro_batch_tokens=16384), learner)
    steps, tokens, reached = 0, 0, 0.0
    while questions and accuracy and (tokens < _WARM_UP_TOKENS if fixed_steps is None else steps < fixed_steps):
        places = range(steps * _WARM_UP_ROWS, (steps + 1) * _WARM_UP_ROWS)
        batch = as_batch(demonstrations(stream(questions, f"{seed}/warm-up", places), places), cpu)
        ramp_down = 3 * (1 - steps / fixed_steps) if fixed_steps else 1.0
        learner.lr = learner.peak_lr * min(1.0, (steps + 1) / 100, ramp_down)
        [[update]] = trainer.step(batch)
        # The chance of sampling a demonstration exactly is the accuracy, and costs nothing to read off.
        reached = float(update.logp.sum(-1).exp().mean())
        if reached >= accuracy and fixed_steps is None:
            break  # that was measured before this step, so `weights` are the ones to keep
        weights = {name: parameter.detach().clone() for name, parameter in learner.master.named_parameters()}
        steps += 1
        tokens += int(batch.length.sum())
    blank.save(folder, weights.__getitem__)
    return steps, reached


def _random_weights(blank: Pretrained, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator("cpu").manual_seed(seed)
    weights = {}
    for name, shape in blank.shapes.items():
        if len(shape) == 1:  # a norm
            weights[name] = torch.ones(shape, device="cpu")
        else:
            weights[name] = 0.1 * torch.randn(shape, generator=generator, device="cpu")
    return weights
