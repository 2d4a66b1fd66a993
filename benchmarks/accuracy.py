"""Time to accuracy, here and in TRL: `python benchmarks/accuracy.py`. It needs trl and peft, and nothing else running.

Both sides train SmolLM2-135M-Instruct on the word problems, with that task's settings and adapters of rank 8. They see
the same prompts, and take turns of five steps. A side stops when it gets 75% of 200 held-out problems right. Only
training is timed, and nanorl's sampler judges both sides.
"""

import functools
import math
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from peer import SAMPLERS, Tuning, peft_config, sampler_settings, trl_settings
from turns import ALLOCATOR, DTYPE, MODEL, Turn, conclude, flags, processes, timed_steps

import nanorl
from nanorl.collect import stream
from nanorl.model import Transformer
from nanorl.pretrained import Pretrained, open_model
from nanorl.tasks.generated import word_problems
from nanorl.tasks.loading import some_of

STEPS_OF_A_TURN = 5
MOST_STEPS = 35  # TRL takes over 20 minutes of one core for these
LEARNING_RATE = 4e-4  # twice the task's default. LoRA tolerates it, and then needs fewer steps.
CLOSE = 0.1  # an evaluation is slow, so there is none until the training accuracy is this close to the target


def held_out_accuracy(model: Transformer, config: nanorl.Config) -> float:
    tokenizer, problems = Pretrained(MODEL).tokenizer, some_of(word_problems().held_out, config.eval_problems)
    episodes = nanorl.generate(
        model,
        [tokenizer.encode_prompt(problem.prompt) for problem in problems],
        range(len(problems)),
        max_new_tokens=config.max_new_tokens,
        stop_ids=tokenizer.stop_ids,
        temperature=config.temperature,
        max_rows=64,
    )
    return statistics.fmean(
        episode.finished and nanorl.is_correct(tokenizer.text(episode.completion), str(problem.answer))
        for episode, problem in zip(episodes, problems, strict=True)
    )


class Side:
    """In a side's process: it times the steps, and reports after every turn."""

    def __init__(self, config: nanorl.Config, target: float) -> None:
        self.config = config
        self.target = target
        self.turn = Turn()
        self.rewards: list[float] = []  # each step's mean

    def before_step(self) -> None:
        if len(self.rewards) % STEPS_OF_A_TURN == 0:
            self.turn.begin()

    def after_step(self, reward: float, policy: Callable[[], Transformer]) -> None:
        self.rewards.append(reward)
        if len(self.rewards) % STEPS_OF_A_TURN == 0:
            self.turn.end(0, functools.partial(self.accuracies, policy))

    def accuracies(self, policy: Callable[[], Transformer]) -> dict[str, Any]:
        training = statistics.fmean(self.rewards[-STEPS_OF_A_TURN:])
        held_out = held_out_accuracy(policy(), self.config) if training >= self.target - CLOSE else math.nan
        return {"steps": len(self.rewards), "training": training, "held_out": held_out}


def run_ours(side: Side) -> None:
    def after_step(run: nanorl.Run) -> None:
        reward = statistics.fmean(episode.log["reward"] for episode in run.source.episodes)
        side.after_step(reward, run.trainer.policy.unsharded)

    timed_steps(side.config, side.before_step, after_step)


def run_trl(side: Side, tuning: Tuning) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ours, tokenizer, rewards = side.config, Pretrained(MODEL).tokenizer, list[float]()

    def reward(completion_ids: list[list[int]], answer: list[str], **others: Any) -> list[float]:
        rewards[:] = [
            float(ids[-1] in tokenizer.stop_ids and nanorl.is_correct(tokenizer.text(ids), gold))
            for ids, gold in zip(completion_ids, answer, strict=True)
        ]
        return list(rewards)

    def policy() -> Transformer:
        with tempfile.TemporaryDirectory() as folder:
            trainer.model.save_pretrained(folder)
            return open_model(folder).load(DTYPE)

    callback = TrainerCallback()
    callback.on_step_begin = lambda *_, **__: side.before_step()
    callback.on_step_end = lambda *_, **__: side.after_step(statistics.fmean(rewards), policy)
    problems = stream(word_problems().train, ours.seed, range(ours.steps * ours.prompts_per_step))
    rows = ours.prompts_per_step * ours.group_size
    longest_prompt = max(len(tokenizer.encode_prompt(problem.prompt)) for problem in problems)
    config = GRPOConfig(
        per_device_train_batch_size=tuning.rows,
        gradient_accumulation_steps=rows // tuning.rows,
        num_generations=ours.group_size,
        max_completion_length=ours.max_new_tokens,
        temperature=ours.temperature,
        learning_rate=ours.lr,
        lr_scheduler_type=ours.lr_decay,
        loss_type="grpo",
        beta=ours.kl_coef,
        max_steps=ours.steps,
        seed=ours.seed,
        shuffle_dataset=False,
        **trl_settings(),
        **sampler_settings(tuning.sampler, rows, longest_prompt + ours.max_new_tokens),
    )
    data = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": p.prompt}], "answer": p.answer} for p in problems]
    )
    adapters = peft_config(ours.lora_rank)
    trainer: Any = GRPOTrainer(MODEL, reward, config, data, callbacks=[callback], peft_config=adapters)
    trainer.train()


def race(target: float, most_steps: int) -> dict[str, dict[str, float]]:
    """Each side's last report, with the seconds of all its turns."""
    reports = {side: {"seconds": 0.0, "held_out": math.nan} for side in ("nanorl", "TRL")}
    print("| | Steps | Seconds so far | Training accuracy | Held-out accuracy |\n|---|---|---|---|---|")
    with processes({"TRL": ALLOCATOR}) as take_turn:
        for _ in range(most_steps // STEPS_OF_A_TURN):
            for side, before in reports.items():
                if before["held_out"] >= target:
                    continue
                now = reports[side] = take_turn(side)
                now["seconds"] += before["seconds"]
                held_out = "" if math.isnan(now["held_out"]) else f"{now['held_out']:.1%}"
                cells = [side, now["steps"], round(now["seconds"]), f"{now['training']:.1%}", held_out]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    return reports


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--target", type=float, default=0.75, help="the held-out accuracy to reach")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trl-rows", type=int, default=8, choices=[4, 8, 16, 32, 64], help="in its micro-batch")
    parser.add_argument("--trl-sampler", default="static", choices=SAMPLERS)
    given = parser.parse_args()
    out = tempfile.mkdtemp() if given.side else None
    config = nanorl.Config(
        model=MODEL, task="word-problems", lora_rank=8, lr=LEARNING_RATE, seed=given.seed, device="cpu", out=out
    )
    if given.small:
        config = replace(config, steps=STEPS_OF_A_TURN, prompts_per_step=2, group_size=2, eval_problems=2)
        given.target, given.trl_rows = 0.0, 4
    if given.side:
        side = Side(config, given.target)
        return run_trl(side, Tuning(given.trl_rows, given.trl_sampler)) if given.side == "TRL" else run_ours(side)
    reports = race(given.target, min(config.steps, MOST_STEPS))
    ours, theirs = (reports[side]["held_out"] >= given.target for side in ("nanorl", "TRL"))
    speedup = "not reached"
    if ours:  # if TRL is not there yet, it would only take longer
        speedup = f"{'' if theirs else 'over '}{reports['TRL']['seconds'] / reports['nanorl']['seconds']:.1f}"
    conclude(f"The speedup to {given.target:.0%}: {speedup}", reports | {"speedup": speedup}, given.json)


if __name__ == "__main__":
    main()
