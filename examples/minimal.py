"""Reinforcement learning in one loop: a tiny model learns to add. Run it with `python examples/minimal.py`."""

import nanorl
from nanorl.losses.grpo import group_advantages, sequence_mean

STEPS, LEARNING_RATE = 200, 1e-3
answers = {f"{a}+{b}=": str(a + b) for a in range(10, 100) for b in range(10, 100)}
# About 5% of the sums are never trained on. The rule treats a+b and b+a alike.
held_out = [f"{a}+{b}=" for a in range(10, 100) for b in range(10, 100) if a * b % 19 == 1]
prompts = [prompt for prompt in answers if prompt not in held_out]


def exact(prompts: list[str], completions: list[str]) -> list[float]:
    """The reward: 1 for the right sum, and 0 for anything else."""
    return [float(text == answers[prompt]) for prompt, text in zip(prompts, completions, strict=True)]


def held_out_accuracy() -> float:
    return sum(exact(held_out, policy.generate(held_out, max_new_tokens=6))) / len(held_out)


# RL can only reinforce what a model sometimes does, so it first imitates answers until it gets one in five right.
policy = nanorl.tiny_model([{"prompt": prompt, "answer": answers[prompt]} for prompt in prompts])
print(f"held-out accuracy before: {held_out_accuracy():.0%}")

hp = nanorl.Hyperparameters(prompts_per_step=128, group_size=4, max_new_tokens=6)
source = nanorl.make_source(policy, prompts, exact, hp, algo="grpo")
learner = policy.learner(LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0.3)

for step in range(STEPS):
    batch = source.collect(policy.model)  # sample a group of answers to each prompt, and score them
    advantage = group_advantages(batch.by_group(batch.score))  # how much better than its group was each answer?
    logp, _ = nanorl.token_logprobs(policy.model, batch)  # [rows, time]
    weight = sequence_mean(batch, hp)  # each token's share of the loss
    loss = -(weight * batch.per_token(advantage) * logp).sum()
    loss.backward()  # the policy gradient: make the better answers more likely
    learner.step(loss)
    learner.lr = LEARNING_RATE * (1 - (step + 1) / STEPS)
    if step % 20 == 0:
        print(f"step {step}: reward {batch.score.mean():.2f}")

print(f"held-out accuracy after: {held_out_accuracy():.0%}")
