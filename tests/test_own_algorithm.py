"""A researcher's algorithm: what it may declare, read and log, and what the run folder keeps of it."""

import ast
import functools
import math
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import nanorl
from nanorl import Algorithm, Config, Hyperparameters, Rollouts, UserError, token_logprobs
from nanorl.losses import ppo, zero_without_advantage
from nanorl.losses.bradley_terry import REWARD_MODEL, margins
from nanorl.losses.grpo import GRPO
from nanorl.losses.sft import SFT
from nanorl.run.algorithms import BUILT_IN, guarded, load_algorithm
from nanorl.run.cli import main
from nanorl.support.files import read_json
from tests.support import (
    CPU,
    QUICK,
    ROOT,
    assert_identical_runs,
    assert_same_run_up_to_rounding,
    flags,
    metrics,
    resume,
    run,
    torchrun,
    train,
    vowel_pairs,
)

HIGH_ENTROPY = ROOT / "examples" / "high_entropy_tokens.py"


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_file_that_names_a_built_in_algorithm_is_that_algorithm(name, model, tmp_path):
    (tmp_path / "mine.py").write_text(f"from nanorl.run.algorithms import BUILT_IN\nALGORITHM = BUILT_IN[{name!r}]\n")
    settings = {"teacher": model} if BUILT_IN[name].teacher else {}
    if BUILT_IN[name].source == "pairs":
        settings = {"data": vowel_pairs(tmp_path / "pairs.jsonl"), "reward": ()}
    assert replace(Config(algo=tmp_path / "mine.py", **settings), algo=name) == Config(algo=name, **settings)
    assert Config(algo=tmp_path / "mine.py", **settings).lr == Config(algo=name, **settings).lr
    mine = train(model, tmp_path / "a", algo=tmp_path / "mine.py", **settings)
    assert_identical_runs(mine, train(model, tmp_path / "b", algo=name, **settings))


def test_a_variant_of_sft_imitates_the_data_whatever_its_defaults(model, tmp_path):
    mine = train(model, tmp_path / "a", algo=replace(SFT, defaults={}))
    assert_identical_runs(mine, train(model, tmp_path / "b", algo="sft"))


def test_no_code_tests_an_algorithms_name():
    for path in (ROOT / "nanorl").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare) and "algo" in ast.unparse(node.left):
                words = {leaf.value for leaf in ast.walk(node) if isinstance(leaf, ast.Constant)}
                assert not words & BUILT_IN.keys(), f"{path} line {node.lineno}"


def first_gradient(algorithm, model, batch, **settings):
    learner, seen = nanorl.load(model, device="cpu").learner(0.0, max_grad_norm=0), []
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(learner.master.norm.weight.grad.clone()))
    [[update]] = nanorl.Trainer(algorithm, Hyperparameters(mini_batches=1, **settings), learner).step(batch)
    return seen[0], update


def scored_batch(model, scores):
    net = nanorl.load(model, device="cpu").model
    episodes = nanorl.generate(net, [[1], [2, 3]], [0, 1], max_new_tokens=9, stop_ids=range(0, 257, 8), samples=4)
    return replace(Rollouts.of(episodes, CPU), score=torch.tensor(scores).float())


@pytest.mark.parametrize("wrap", [lambda f: f, functools.wraps(ppo.clipped_loss)], ids=["plain", "wraps"])
def test_a_loss_with_a_term_of_its_own_keeps_its_gradient_in_tied_groups(wrap, model):
    net, batch = nanorl.load(model, device="cpu").model, scored_batch(model, [1] * 8)
    logp, _ = token_logprobs(net, batch)
    # The term is zero one nat lower, so a probe with other log-probs would take it for nothing.
    margin = 0.5 - logp[batch.acted].max().item()
    extra = (GRPO.weights(batch, Hyperparameters()) * (logp + margin).relu()).sum()
    (expected,) = torch.autograd.grad(extra, net.norm.weight)
    calls = []

    @wrap
    def loss(logp, batch, hp):
        calls.append(logp.requires_grad)
        return GRPO.token_loss(logp, batch, hp) + (logp + margin).relu()

    gradient, update = first_gradient(replace(GRPO, token_loss=loss), model, batch)
    assert expected.norm() > 1e-3 and calls == [True] and update.idle is None
    torch.testing.assert_close(gradient, expected)
    assert first_gradient(GRPO, model, batch)[1].idle.all()


@pytest.mark.parametrize("tokens", [12, 1000])
def test_the_example_trains_on_the_fifth_of_the_whole_batch_with_the_highest_entropy(tokens, model):
    net, batch = nanorl.load(model, device="cpu").model, scored_batch(model, [0, 1, 2, 3, 4, 1, 0, 0])
    logp, entropy = token_logprobs(net, batch)
    ranked = entropy[batch.acted].sort(descending=True).values
    chosen = batch.acted & (entropy >= ranked[math.ceil(len(ranked) / 5) - 1])
    assert 0.2 <= chosen.sum() / len(ranked) < 0.3
    batch = nanorl.with_advantages(GRPO, batch, Hyperparameters())
    loss = -(GRPO.weights(batch, Hyperparameters()) * batch.advantage * logp)[chosen].sum()
    gradient, update = first_gradient(load_algorithm(str(HIGH_ENTROPY)), model, batch, micro_batch_tokens=tokens)
    assert torch.equal(update.batch.advantage != 0, chosen)
    torch.testing.assert_close(gradient, torch.autograd.grad(loss, net.norm.weight)[0])


def test_its_settings_metrics_step_number_and_source_reach_the_run_folder(model, tmp_path, capsys):
    file, out = shutil.copy(HIGH_ENTROPY, tmp_path / "mine.py"), tmp_path / "run"
    settings = QUICK | {"model": model, "algo": file, "out": out, "set": ["top-share=0.5", "first_step=3"]}
    assert main(["train", *flags(**settings | {"steps": 2})]) == 0
    assert main(["train", *flags(out=out, resume=True, steps=4, set="first_step=3")]) == 0
    assert read_json(out / "config.json")["settings"]["set"] == {"top_share": 0.5, "first_step": 3}
    shares = [row["algo/trained_share"] for row in metrics(out)[1:]]
    assert min(shares[:2]) > 0.8 and max(shares[2:]) < 0.7
    assert (out / "algorithm.py").read_text() == file.read_text() and "warning: the algo" not in capsys.readouterr().err

    with pytest.raises(UserError, match="cannot change --set"):
        resume(out, set={"top_share": 0.1})
    file.write_text(file.read_text() + "# edited\n")
    resume(out, steps=5)
    assert capsys.readouterr().err.count(f"began with: see {file}") == 1
    assert (out / "algorithm-2.py").read_text().endswith("# edited\n")
    assert (out / "algorithm.py").read_text() == HIGH_ENTROPY.read_text()


def test_every_part_sees_the_step_that_the_metrics_give(model, tmp_path):
    seen = set()

    def spy(name, function):
        def part(*arguments):
            seen.add((name, arguments[-2].step))
            return function(*arguments)

        return part

    names = ("advantages", "weights", "token_loss", "shape", "keep")
    parts = {name: spy(name, getattr(BUILT_IN["dapo"], name)) for name in names}
    algorithm = replace(BUILT_IN["dapo"], **parts, metrics=lambda logp, batch, hp: {"step": batch.step})
    out = train(model, tmp_path, algo=algorithm, steps=2)
    train(model, tmp_path, algo=algorithm, steps=3, resume=True)
    assert seen == {(name, step) for name in names for step in (1, 2, 3)}
    assert [row["algo/step"] for row in metrics(out)[1:]] == [1, 2, 3]
    assert "def spy(name, function):" in (out / "algorithm.py").read_text()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["share=1"], "--set share: the algorithm has no such setting. It declares rate, count, on, mode"),
        (["rate=high"], "--set rate must be a finite number"),
        (["rate=nan"], "--set rate must be a finite number"),
        (["count=1.5"], "--set count must be a whole number"),
        (["on=maybe"], "--set on must be true or false"),
        ({"count": True}, "--set count must be a whole number"),
        (["rate"], "takes NAME=VALUE"),
    ],
)
def test_a_setting_has_the_type_of_its_default(given, said):
    algorithm = replace(GRPO, settings={"rate": 0.5, "count": 1, "on": True, "mode": "a"})
    values = Config(algo=algorithm, set=["rate=1", "on=False", "mode=007=x"]).set
    assert values == {"rate": 1.0, "count": 1, "on": False, "mode": "007=x"} and type(values["rate"]) is float
    with pytest.raises(UserError, match=said):
        Config(algo=algorithm, set=given)


def test_a_recipe_can_give_its_settings_and_a_flag_overrides_only_its_own(tmp_path):
    (tmp_path / "a.toml").write_text(f"algo = '{HIGH_ENTROPY}'\n[set]\ntop-share = 0.5\nfirst_step = 4")
    assert Config(recipe=tmp_path / "a.toml", set="first_step=9").set == {"top_share": 0.5, "first_step": 9}
    assert Config(recipe=tmp_path / "a.toml", algo="grpo").set == {}


def test_what_is_read_without_being_declared_is_right_or_an_error(model, tmp_path):
    def by_logp(batch, hp):
        return batch.old_logp

    batch = scored_batch(model, [0] * 8)
    _, update = first_gradient(replace(GRPO, advantages=by_logp), model, batch)
    torch.testing.assert_close(update.batch.advantage, update.logp, atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="must set needs_entropy=True"):
        first_gradient(replace(GRPO, advantages=lambda batch, hp: batch.old_entropy), model, batch)
    with pytest.raises(UserError, match="one number for each name"):
        train(model, tmp_path, algo=replace(GRPO, metrics=lambda logp, batch, hp: {"all": logp}))


def failing_once(part, fail, call=1):
    """`part`, except that it runs `fail` in this call of step 3."""
    steps_seen = []

    def unlucky(*arguments):
        steps_seen.append(arguments[-2].step)
        if steps_seen[-1] == 3 and steps_seen.count(3) == call:
            fail()
        return part(*arguments)

    return unlucky


@pytest.mark.parametrize(
    ("role", "call", "fail", "said"),
    [
        ("token_loss", 1, lambda: 1 / 0, "raised ZeroDivisionError"),
        ("token_loss", 3, sys.exit, "raised SystemExit"),  # after two updates
        ("advantages", 1, lambda: {}["a"], "raised KeyError"),
        ("metrics", 1, lambda: 1 / 0, "raised ZeroDivisionError"),  # after all of them
    ],
)
def test_a_part_that_fails_anywhere_in_a_step_is_named_and_the_step_before_is_saved(
    role, call, fail, said, model, tmp_path
):
    sound = replace(ppo.PPO, metrics=lambda logp, batch, hp: {})
    algorithm = replace(sound, **{role: failing_once(getattr(sound, role), fail, call)})
    settings = {"kl_coef": 0.1, "kl_target": 0.01, "kl_horizon": 12}
    with pytest.raises(UserError, match=rf"unlucky \(its {role}\) failed: .* {said}.*\nThe run is saved as of step 2"):
        train(model, tmp_path / "a", algo=algorithm, **settings)
    again = train(model, tmp_path / "a", algo=algorithm, resume=True)
    assert_identical_runs(again, train(model, tmp_path / "b", algo="ppo", **settings))


@pytest.mark.parametrize(("failing_update", "saved"), [(1, 2), (2, 0)])
def test_a_model_too_large_to_copy_is_saved_unless_the_weights_have_moved(
    failing_update, saved, model, tmp_path, monkeypatch
):
    def fail():
        raise UserError("enough.")

    monkeypatch.setattr("nanorl.run.trainer_state._MOST_UNDO_BYTES", 0)
    algorithm = replace(GRPO, token_loss=failing_once(GRPO.token_loss, fail, failing_update))
    with pytest.raises(UserError, match=f"enough.\nThe run is saved as of step {saved}"):
        train(model, tmp_path / "a", algo=algorithm)
    assert_identical_runs(train(model, tmp_path / "a", algo=algorithm, resume=True), train(model, tmp_path / "b"))


def test_a_loss_whose_backward_pass_fails_saves_the_run(model, tmp_path):
    def loss(logp, batch, hp):
        ratio = logp.exp()
        return ratio.mul_(2) if batch.step == 3 else ratio

    with pytest.raises(RuntimeError, match="inplace operation"):
        train(model, tmp_path, algo=replace(GRPO, token_loss=loss))
    assert (tmp_path / "checkpoints" / "step-2").is_dir()


def test_a_part_may_turn_off_gradients_and_keeps_its_promise_about_idle_rows(model, tmp_path):
    @zero_without_advantage
    def loss(logp, batch, hp):
        result = GRPO.token_loss(logp, batch, hp)
        torch.set_grad_enabled(False)
        return result

    algorithm = replace(GRPO, token_loss=loss)
    assert guarded(algorithm).may_skip_rows
    assert_identical_runs(train(model, tmp_path / "a", algo=algorithm), train(model, tmp_path / "b"))


@pytest.mark.integration
def test_an_error_in_one_ranks_loss_reaches_the_user_and_the_step_before_is_saved(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, os\nfrom nanorl.losses.grpo import GRPO\nsteps = []\n"
        "def loss(logp, batch, hp):\n    steps.append(batch.step)\n"
        "    if os.environ.get('RANK') == '1' and steps.count(2) == 3:\n        raise ValueError('only here')\n"
        "    return GRPO.token_loss(logp, batch, hp)\n"
        "ALGORITHM = dataclasses.replace(GRPO, token_loss=loss)\n"
    )
    words = flags(**QUICK, model=model, algo=tmp_path / "mine.py", adam_eps=1e-5, out=tmp_path / "run")
    said = run(*torchrun(2), "train.py", *words, status=1).stderr
    assert said.count("mine.py line 7 raised ValueError: only here.\nThe run is saved as of step 1") == 1
    assert_same_run_up_to_rounding(resume(tmp_path / "run"), train(model, tmp_path / "unbroken", adam_eps=1e-5))


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ({"advantages": lambda batch, hp: batch.score}, "advantages must be a tensor"),
        ({"weights": lambda batch, hp: 0.1}, "weights must be a tensor"),
        ({"token_loss": lambda logp, batch, hp: logp.mean()}, "token_loss must be a tensor"),
        ({"token_loss": lambda logp, batch, hp: logp.detach()}, "there is no gradient"),
        ({"shape": lambda batch, hp: replace(batch, reward=batch.reward.sum(-1))}, "shaped reward must be a tensor"),
        ({"keep": lambda batch, hp: torch.ones(batch.groups).long()}, "keep must be a tensor of 4 bools"),
    ],
)
def test_a_part_that_returns_the_wrong_shape_is_named(part, said, model, tmp_path):
    with pytest.raises(UserError, match=said):
        train(model, tmp_path, algo=replace(GRPO, **part))


def test_a_run_that_sampled_does_not_go_on_by_imitating_its_data(model, tmp_path):
    script = "from dataclasses import replace\nfrom nanorl.losses.sft import SFT\nALGORITHM = replace(SFT, {})\n"
    file = tmp_path / "mine.py"
    file.write_text(script.format("source='samples'"), encoding="utf-8")
    out = train(model, tmp_path / "run", algo=file, steps=1)
    file.write_text(script.format(""), encoding="utf-8")
    with pytest.raises(UserError, match='source="samples"'):
        resume(out, steps=2)


def test_pairs_and_a_reference_are_all_that_a_preference_loss_for_a_policy_needs(model, tmp_path):
    def loss(logp, batch, hp):
        return batch.per_token(-F.logsigmoid(margins((logp - batch.ref_logp).sum(-1))).repeat_interleave(2))

    algorithm = replace(REWARD_MODEL, token_loss=loss, scalar_head=False, reference=True)
    settings = {"algo": algorithm, "data": vowel_pairs(tmp_path / "a.jsonl"), "reward": (), "eval_problems": 60}
    rows = metrics(train(model, tmp_path / "run", **settings, steps=30, lr=1e-2, micro_batch_tokens=20))
    assert rows[0]["eval/loss"] == pytest.approx(math.log(2)) == rows[1]["loss"] and rows[-1]["eval/accuracy"] > 0.8


def test_whole_groups_are_never_cut(model):
    sizes = []

    def loss(logp, batch, hp):
        sizes.append(len(batch))
        return GRPO.token_loss(logp, batch, hp)

    algorithm = Algorithm(advantages=GRPO.advantages, weights=GRPO.weights, token_loss=loss, whole_groups=True)
    first_gradient(algorithm, model, scored_batch(model, range(8)), micro_batch_tokens=1)
    assert sizes == [4, 4]


def test_episodes_without_log_probs_are_not_weighted_down(model):
    sampled = scored_batch(model, range(8))
    by_hand = replace(sampled, sampler_logp=sampled.sampler_logp.masked_fill(sampled.acted, torch.nan))
    torch.testing.assert_close(first_gradient(GRPO, model, by_hand)[0], first_gradient(GRPO, model, sampled)[0])
