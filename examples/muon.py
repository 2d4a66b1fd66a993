"""Muon (Jordan et al. 2024) in place of AdamW: it orthogonalises each matrix's momentum, and steps along the result.

Muon is for the matrices inside the blocks. AdamW keeps the embedding, the output matrix and the norms. Checkpoints hold
the state of both, so --resume works, if it is given to this script.

python examples/muon.py
"""

import torch

import nanorl


def train(config: nanorl.Config) -> None:
    with nanorl.Run(config) as run:
        source, trainer = run.source, run.trainer
        weights = trainer.policy.trained()
        matrices = [weight for name, weight in weights.items() if name.startswith("blocks.") and weight.ndim == 2]
        # match_rms_adamw scales a step by 0.2 sqrt(the matrix's longer side), so AdamW's learning rate suits it too.
        muon = torch.optim.Muon(matrices, config.lr, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw")
        trainer.policy.use_optimizer(muon)
        for step in run.steps():
            trainer.set_lr(nanorl.lr_factor(step, config, run.budget_spent))
            batch = source.collect(trainer.sampling_model())
            run.log(batch, trainer.step(batch))
            if run.is_due(config.eval_every):
                run.evaluate()
            if run.is_due(config.save_every):
                run.save()


if __name__ == "__main__":
    with nanorl.command_line() as config:
        train(config)
