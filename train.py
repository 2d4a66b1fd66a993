"""Train a language model: `torchrun train.py --algo grpo`, or the same with `python`. --help lists the flags.

This is the whole loop, for every algorithm. To try an idea of your own, copy this file and change it. Your copy keeps
the flags, evaluation, checkpoints and FSDP.
"""


def main() -> None:
    import nanorl  # not at the top: a worker process that your code starts imports this file, and needs no torch

    # `command_line` turns the flags into a Config. `Run` loads the data and the models, and resumes from a checkpoint
    # if asked to. On Ctrl-C or an error it saves the last whole step. At the end it writes the trained model.
    with nanorl.command_line() as config, nanorl.Run(config) as run:
        source, trainer = run.source, run.trainer
        for step in run.steps():  # 1, 2, 3 ...
            # The learning rate warms up, and then decays until --steps or --token-budget is reached.
            trainer.set_lr(nanorl.lr_factor(step, config, run.budget_spent))

            # Sample a group of completions for each prompt, and score them: nanorl/collect.py.
            # For SFT and DPO, the completions come from the data instead.
            batch = source.collect(trainer.sampling_model())

            # Turn the scores into advantages, and take optimizer steps on the algorithm's loss: nanorl/loop.py.
            updates = trainer.step(batch)

            run.log(batch, updates)  # this ends the step
            if run.is_due(config.eval_every):
                run.evaluate()  # on held-out problems
            if run.is_due(config.save_every):
                run.save()  # a checkpoint, for --resume


if __name__ == "__main__":
    main()
