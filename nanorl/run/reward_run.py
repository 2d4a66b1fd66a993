"""--algo reward: a run whose steps fit a reward model to pairs."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanorl import parallel
from nanorl.batching import map_rows
from nanorl.console import say
from nanorl.logprobs import sequence_scores
from nanorl.loop import fit_pairs
from nanorl.losses.bradley_terry import margins, pair_loss
from nanorl.pretrained import Pretrained
from nanorl.report import curves
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.steps import Learned, Run
from nanorl.tasks.environment import Attempt, Question, as_batch, demonstrations, stream

_REFERENCE_ANSWERS = 256  # their mean is then known to a sixteenth of their spread


class RewardRun(Run):
    def _learn(self) -> Learned:
        config, cursor = self.config, self.state.cursor
        places = range(cursor, cursor + config.prompts_per_step)
        pairs = demonstrations(stream(self.inputs.train, config.seed, places), places)
        with self.trainer.clock("update"):
            batch = as_batch(pairs, self.inputs.device)
            scores, norm = fit_pairs(self.trainer.policy, batch, config.micro_batch_tokens)
        row = {
            "updates": int(math.isfinite(norm)),
            "updates_skipped": int(not math.isfinite(norm)),
            "grad_norm": norm,
            "loss": float(pair_loss(scores).mean()),
            "accuracy": float(_wins(margins(scores)).mean()),
        }
        return Learned(row, pairs, [], places.stop)

    @torch.no_grad()
    def _scores(self, episodes: Sequence[Episode], together: int = 1) -> Tensor:
        model, batch = self.trainer.policy.model, Rollouts.of(episodes, self.inputs.device)
        tokens = self.config.micro_batch_tokens
        return map_rows(lambda rows: sequence_scores(model, rows), batch, tokens, together=together).cpu()

    def _evaluate(self) -> tuple[dict[str, float], list[Attempt]]:
        questions, began = self.inputs.held_out, time.perf_counter()
        pairs = demonstrations(questions, range(len(questions)))
        scores = self._scores([attempt.episode for attempt in pairs], together=2)
        lengths = scores.new_tensor([len(attempt.text) for attempt in pairs])
        figures = {"eval/problems": len(questions), "eval/loss": float(pair_loss(scores).mean())}
        for name, judge in {"eval/accuracy": scores, "eval/longer_accuracy": lengths}.items():
            figures |= mean_and_error(name, _wins(margins(judge)).tolist(), questions)
        parallel.on_first_rank(lambda: curves.draw_calibration(margins(scores).tolist(), self.out / "calibration.png"))
        scored = [replace(attempt, score=score) for attempt, score in zip(pairs, scores.tolist(), strict=True)]
        return figures | {"time/eval": time.perf_counter() - began}, scored

    def _export_layout(self) -> Pretrained:
        """The loss fixes only differences, so we choose the zero: the mean score of the reference answers."""
        tokenizer, train = self.start.tokenizer, self.inputs.train
        references = {
            (q.problem.key, text): q for q in train if isinstance(text := q.problem.columns.get("reference"), str)
        }
        answers = references or {(q.problem.key, q.problem.demonstration or ""): q for q in train}
        some = stream(list(answers.items()), "reference", range(min(len(answers), _REFERENCE_ANSWERS)))
        texts = [tokenizer.encode_dialogue(q.problem.prompt, text, self.inputs.raw) for (_, text), q in some]
        mean = float(self._scores([Episode(ids, number) for number, ids in enumerate(texts)]).mean())
        say(f"scores are shifted so that {len(texts)} {'reference' if references else 'chosen'} answers average zero")
        return self.start.as_classifier(score_shift=mean + self.start.arch.score_shift, raw_text=self.inputs.raw)


def _wins(margin: Tensor) -> Tensor:
    return (margin.sign() + 1) / 2  # a draw is half a win


def mean_and_error(name: str, values: list[float], questions: Sequence[Question]) -> dict[str, float]:
    """Pairs for one prompt tend to be right or wrong together, so the standard error counts prompts as its units."""
    mean = sum(values) / len(values)
    residuals: dict[str, float] = defaultdict(float)
    for value, question in zip(values, questions, strict=True):
        residuals[question.problem.key] += value - mean
    if (prompts := len(residuals)) < 2:
        return {name: mean}
    variance = sum(residual**2 for residual in residuals.values()) * prompts / (prompts - 1)
    return {name: mean, f"{name}/se": math.sqrt(variance) / len(values)}
