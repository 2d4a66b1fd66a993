"""The models of a run: building them from the starting weights, and exporting the trained one."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nanorl.collect import stream
from nanorl.engine import parallel
from nanorl.engine.batching import map_rows
from nanorl.engine.placement import Weights, build
from nanorl.learner import Learner
from nanorl.logprobs import sequence_scores
from nanorl.loop import Trainer, forward
from nanorl.lora import LoRA
from nanorl.model import Architecture, Transformer
from nanorl.pretrained import Pretrained
from nanorl.pretrained.adapter import Adapter
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.plan import Plan
from nanorl.support.console import say
from nanorl.tasks.demonstrations import Imitation, tokens_of

_REFERENCE_ANSWERS = 256  # their mean is then known to a sixteenth of their spread


def make_trainer(plan: Plan, start: Pretrained) -> Trainer:
    """With the models that the algorithm and the settings ask for."""
    config, algorithm = plan.config, plan.algorithm
    arch, weights = start.arch, start.weight
    if algorithm.scalar_head:  # the head's spread is that of Huang et al. 2024
        policy = _learner(plan, *with_scalar_head(arch, weights, (arch.width + 1) ** -0.5, config.seed), config.lr)
    else:
        policy = _learner(plan, arch, weights, config.lr)
    trainer = Trainer(algorithm, config.hyperparameters(), policy)
    needs_reference = config.kl_coef or algorithm.reference
    if needs_reference and policy.lora and not algorithm.scalar_head:
        trainer.reference = policy.model  # with its adapters off
    elif needs_reference:
        trainer.reference = _frozen(plan, start, plan.dtype)
    if plan.teacher:
        trainer.teacher = _frozen(plan, plan.teacher, plan.teacher_dtype)
    if algorithm.critic:
        body = plan.critic or start
        lr = config.lr if config.critic_lr is None else config.critic_lr
        trainer.critic = _learner(plan, *with_scalar_head(body.arch, body.weight), lr)
    return trainer


def let_go_of_shards(trainer: Trainer) -> None:
    """A sharded model keeps its process group's threads alive, and the user's script still holds the trainer."""
    if parallel.size() > 1:
        for learner in trainer.learners.values():
            vars(learner).clear()
        trainer.reference = trainer.teacher = None


def _frozen(plan: Plan, model: Pretrained, dtype: torch.dtype) -> Transformer:
    sharded, offload = parallel.size() > 1, plan.config.offload_reference
    return build(model.arch, model.weight, plan.device, dtype, sharded=sharded, offload=offload)


def _learner(plan: Plan, arch: Architecture, weights: Weights, lr: float) -> Learner:
    config = plan.config
    return Learner(
        arch,
        weights,
        plan.device,
        plan.dtype,
        lr=lr,
        betas=(config.adam_beta1, config.adam_beta2),
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        sharded=parallel.size() > 1,
        offload=config.offload_optimizer,
        recompute=config.activation_checkpointing,
        lora=LoRA(config.lora_rank, config.lora_alpha, config.seed) if config.lora_rank else None,
    )


def with_scalar_head(
    arch: Architecture, weights: Weights, head_std: float = 0.0, seed: int = 0
) -> tuple[Architecture, Weights]:
    """A reward model as it is, or a language model's body under a new head. A head of zeros expects nothing yet."""
    if arch.scalar_head:
        return arch, weights
    head = head_std * torch.randn(1, arch.width, generator=torch.Generator().manual_seed(seed), device="cpu")

    def weight(name: str) -> Tensor:
        return head if name == "head.weight" else weights(name)

    return replace(arch, scalar_head=True, tied=False), weight


@torch.no_grad()
def is_sound(plan: Plan, learner: Learner) -> bool:
    """Whether its weights, its optimizer's state and its outputs are finite. Every rank gets the same answer."""
    # Norms, because a weight of 1e30 is finite, but its square is not, and so the model is dead all the same.
    norms = torch.stack([torch.linalg.vector_norm(parallel.piece(x)) for x in learner.tensors().values()])
    prompt = plan.task.rows[0].prompt[-8:] or [0]  # a pair has no prompt if its two texts start differently
    batch = Rollouts.of([Episode(prompt, completion=prompt[:1], logp=[0.0])], plan.device)
    hp = plan.config.hyperparameters()
    outputs = map_rows(partial(forward, learner.model, hp), batch, hp.micro_batch_tokens)
    return all(parallel.gather(lambda: bool(norms.isfinite().all() and outputs.isfinite().all())))


def export(plan: Plan, learner: Learner, start: Pretrained, out: Path) -> None:
    """Write model/, and with LoRA adapter/. Every rank helps to gather the trained weights, and the first writes."""
    if plan.algorithm.scalar_head:
        shift = start.arch.score_shift + _mean_reference_score(plan, learner.model)
        start = start.as_classifier(score_shift=shift, raw_text=plan.task.rules.chat.raw, sft_tokens=True)
    trained = {}
    for name, parameter in learner.trained().items():
        whole = parallel.whole(parameter, torch.float32, plan.device)
        if parallel.rank() == 0:
            trained[name] = whole.cpu()

    def write() -> None:
        if learner.lora:  # merged into the weights as they are stored, not as the compute dtype has rounded them
            result = start.with_adapter(Adapter.of(start.arch, learner.lora, trained))
            result.save_adapter(out / "adapter")
        else:
            result = start.with_weights(trained.__getitem__)
        result.save(out / "model", result.weight, getattr(torch, plan.config.export_dtype))

    parallel.on_first_rank(write)


@torch.no_grad()
def _mean_reference_score(plan: Plan, reward_model: Transformer) -> float:
    """The loss fixes only differences, so we choose the zero: the mean score of the reference answers."""
    references, chosen = {}, {}  # (the prompt's key, an answer) -> the problem with that answer
    for problem in plan.task.problems:
        chosen[problem.key, problem.demonstration or ""] = problem
        reference = problem.columns.get("reference")
        if isinstance(reference, str):
            references[problem.key, reference] = replace(problem, demonstration=reference, pair=None)
    answers = list((references or chosen).values())
    episodes: list[Episode] = []
    for problem in stream(answers, "reference", range(min(len(answers), _REFERENCE_ANSWERS))):
        tokens = tokens_of(Imitation(plan.task.rules.chat).scored(problem))
        episodes.append(Episode(tokens, group=len(episodes)))
    batch = Rollouts.of(episodes, plan.device)
    scores = map_rows(lambda rows: sequence_scores(reward_model, rows), batch, plan.config.micro_batch_tokens)
    say(f"scores are shifted so that {len(episodes)} {'reference' if references else 'chosen'} answers average zero")
    return float(scores.mean())
