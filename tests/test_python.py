"""nanorl from Python: runs made of objects, nanorl.load, and a loop of one's own."""

import ast
import functools
import json
import re
import runpy
import sys
from dataclasses import replace

import numpy
import pytest
import torch
from safetensors.torch import load_file

import nanorl
from nanorl import Config, Episode, Hyperparameters, Rollouts, Trainer, UserError, token_logprobs
from nanorl.losses.built_in import BUILT_IN
from nanorl.losses.dapo import DAPO
from nanorl.losses.grpo import GRPO
from nanorl.losses.ppo import PPO
from nanorl.run.cli import main
from tests import rewards, tools
from tests.support import (
    CPU,
    QUICK,
    REWARDS,
    ROOT,
    assert_identical_runs,
    fitting,
    flags,
    metrics,
    random_model,
    resume,
    run,
    samples,
    torchrun,
    train,
    weights,
    write_rows,
)

ROWS = [{"prompt": f"{i}+1=", "answer": str(i + 1), "level": i % 3} for i in range(20)]
MINIMAL = ROOT / "examples" / "minimal.py"


def test_objects_give_the_run_that_files_give(model, tmp_path):
    files = {"data": write_rows(tmp_path / "a.jsonl", ROWS), "eval_data": write_rows(tmp_path / "b.jsonl", ROWS[:3])}
    named = [f"{REWARDS}:odd_share", f"{REWARDS}:starts_odd@0.1", "length@0.5"]
    tool = f"{ROOT / 'tests' / 'tools.py'}:repeat"
    expected = train(model, tmp_path / "files", **files, reward=named, algo="dapo", tools=tool)
    objects = {"data": iter(ROWS), "eval_data": ROWS[:3], "algo": replace(DAPO), "tools": [tools.repeat]}
    functions = [rewards.odd_share, (rewards.starts_odd, 0.1), ("length", 0.5)]
    assert_identical_runs(train(model, tmp_path / "objects", **objects, reward=functions), expected)


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_of_files_has_the_same_order_in_every_process(kind, tmp_path):
    paths = [str(write_rows(tmp_path / f"{name}.jsonl", ROWS)) for name in "abcdefgh"]
    assert list(nanorl.Config(data=kind(paths)).data) == paths


def test_the_contracts_example(model, tmp_path, monkeypatch):
    def exact(prompts, completions, answer, **columns):
        return [float(nanorl.is_correct(text, gold)) for text, gold in zip(completions, answer, strict=True)]

    def brief(completions):
        return [-len(text) for text in completions]

    monkeypatch.chdir(tmp_path)
    config = Config(model=model, data=ROWS, reward=[exact, (brief, 0.1)], algo=GRPO, steps=2, max_new_tokens=8)
    folder = nanorl.train(config)
    last = nanorl.read_metrics(folder)[-1]
    assert last["step"] == 2 and last["reward"] == pytest.approx(last["rewards/exact"] + 0.1 * last["rewards/brief"])
    (text,) = nanorl.load(folder).generate(["47+38="], temperature=0, max_new_tokens=8)
    assert isinstance(text, str) and nanorl.train(config) != folder  # the rows were not used up


def test_a_dataset_and_a_list_of_prompts_are_data_and_any_callable_is_a_reward(model, tmp_path):
    datasets = pytest.importorskip("datasets")

    class Judge:
        async def __call__(self, completions, gold):
            return [float(answer == "85") for answer in gold]

    def scaled(completions, by):
        return [by] * len(completions)

    table = datasets.Dataset.from_list([{"prompt": str(i), "answer": 85} for i in range(9)]).with_format("torch")
    callables = [Judge(), functools.partial(scaled, by=2), lambda completions: [3] * len(completions)]
    last = metrics(train(model, tmp_path / "a", data=table, reward=callables, steps=1))[-1]
    assert (last["rewards/Judge"], last["rewards/scaled"], last["rewards/lambda"]) == (1, 2, 3)
    chat = [{"role": "user", "content": "Hi"}]
    out = train(model, tmp_path / "b", data=["Hello", chat], eval_data=["Bye"], reward=(rewards.odd_share, 2))
    assert {str(row["prompt"]) for row in samples(out)} == {"Hello", str(chat), "Bye"}
    for wrong, said in [(datasets.DatasetDict(train=table), "give one split"), (table.to_pandas(), "to_dict")]:
        with pytest.raises(UserError, match=said):
            Config(data=wrong)


def test_numpys_numbers_and_pandas_empty_cells_read_as_a_file_would_hold_them():
    (row,) = Config(data=[{"prompt": "a", "answer": numpy.int64(7), "hint": float("nan"), "v": numpy.ones(1)}]).data
    assert json.dumps(row) == '{"prompt": "a", "answer": 7, "hint": null, "v": [1.0]}'


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data": []}, "data has no rows"),
        ({"data": {"prompt": ["a", "b"]}}, "not a dict with the keys"),
        ({"data": [("a", "b")]}, "data row 1 must be a prompt, or a dict"),
        ({"eval_data": 7}, "eval_data must be a file's path, or an iterable"),
        ({"data": [{"prompt": "a"}, {"topic": "b"}]}, "data row 2 has no prompt"),
        ({"data": ROWS, "task": "sentiment"}, "reads its publisher's files"),
        ({"reward": [0.5]}, "a reward must be a name, a function, or a pair"),
        ({"reward": [(rewards.zero, float("nan"))]}, "must be a finite number"),
        ({"reward": lambda completions, hint: []}, "the reward lambda needs the argument 'hint'"),
        ({"tools": [lambda text: text]}, "Define it with def"),
        ({"algo": GRPO.token_loss}, "or a nanorl.Algorithm"),
    ],
)
def test_a_wrong_object_is_refused_before_a_folder_is_made(settings, said, model, tmp_path):
    with pytest.raises(UserError, match=said):
        train(model, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_of_objects_resumes_with_the_same_objects_and_the_command_line_says_why_it_cannot(
    model, tmp_path, capsys
):
    failing = [True]

    def odd(completion_ids, trainer_state):
        if trainer_state.global_step == 2 and failing:
            raise ValueError(failing.pop())
        return rewards.odd_share(completion_ids)

    def objects():  # equal, but never the same ones
        return {"data": [row | {"game": object()} for row in ROWS], "reward": odd, "algo": replace(PPO)}

    out = tmp_path / "a"
    with pytest.raises(UserError, match="saved as of step 2. Go on with the same Config, and out=.*resume=True"):
        train(model, out, **objects())
    assert main(["train", *flags(out=out, resume=True)]) == 2
    assert "started from Python, with objects for algo and data and reward" in capsys.readouterr().err
    for other, said in [
        ({"reward": rewards.zero}, "cannot change --reward .*<function odd from Python>"),
        ({"reward": (odd, 2)}, "cannot change --reward"),
        ({"algo": replace(GRPO)}, "cannot change --algo"),
        ({"data": ROWS[::-1]}, "the data has changed"),
    ]:
        with pytest.raises(UserError, match=said):
            resume(out, **objects() | other)
    assert_identical_runs(resume(out, **objects()), train(model, tmp_path / "b", **objects()))
    config = Config(**QUICK | objects(), model=model, out=out)
    assert metrics(nanorl.train(replace(config, resume=True, steps=4)))[-1]["step"] == 4
    assert main(["report", str(out)]) == main(["sample", "--model", str(out), "hi"]) == 0


def test_a_built_in_algorithm_given_as_an_object_is_its_name():
    assert Config(algo=DAPO) == Config(algo="dapo")


@pytest.mark.integration
def test_a_script_of_objects_runs_on_two_ranks(model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, nanorl\n"
        "rows = [{'prompt': str(i), 'check': lambda text: len(text)} for i in range(20)]\n"
        "reward = lambda completions, check: [f(text) for f, text in zip(check, completions)]\n"
        "nanorl.train(nanorl.Config(model=sys.argv[1], out=sys.argv[2], data=rows, reward=reward, steps=1, "
        "max_new_tokens=4))\n"
    )
    run(*torchrun(2), script, model, tmp_path / "two")
    run(sys.executable, script, model, tmp_path / "one")
    assert metrics(tmp_path / "two")[1]["reward"] == metrics(tmp_path / "one")[1]["reward"] > 0


@pytest.mark.integration
def test_in_a_notebook_the_bar_is_cleared_an_error_is_short_and_a_second_run_works(model, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        "import nanorl, dataclasses\nfrom nanorl.losses.grpo import GRPO\n"
        "async def odd(completion_ids):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"
        "def doubled(batch, hp):\n    return 2 * GRPO.advantages(batch, hp)\n"
        f"config = nanorl.Config(model={str(model)!r}, data=map(str, range(20)), reward=odd, steps=2,\n"
        "    max_new_tokens=4, algo=dataclasses.replace(GRPO, advantages=doubled), offload_optimizer=True)",
        "first = nanorl.train(config)",
        "nanorl.train(dataclasses.replace(config, reward=lambda completions: 1 / 0))",
        "second = nanorl.train(config)\n"
        "assert [r['eval/reward'] for r in nanorl.read_metrics(first)[::2]] == "
        "[r['eval/reward'] for r in nanorl.read_metrics(second)[::2]]\n"
        "assert 'def doubled' in (second / 'algorithm.py').read_text()",
    ]
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(book, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    errors = [(number, out) for number, cell in enumerate(book.cells) for out in cell.outputs if "traceback" in out]
    assert [number for number, _ in errors] == [2], errors
    (shown,) = errors[0][1].traceback
    assert shown.startswith("UserError: the reward lambda raised ZeroDivisionError")
    (page,) = [out.data["text/html"] for out in book.cells[1].outputs if "data" in out]
    assert "<iframe" in page and "train-0-2" in page
    printed = [out for out in book.cells[1].outputs if "text" in out]
    text = {name: "".join(o.text for o in printed if o.name == name) for name in ("stdout", "stderr")}
    on_screen = [line.rpartition("\r")[2] for line in text["stdout"].split("\n")]
    assert "0/2" in text["stdout"] and "0/2" not in text["stderr"] and not any("/2 [" in line for line in on_screen)


def test_generate_gives_what_sample_py_gives_and_takes_its_settings(tmp_path, capsys):
    folder = random_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    policy = nanorl.load(folder, device="cpu")
    for settings in [{"temperature": 0}, {"seed": 3, "top_k": 5, "system_prompt": "Be brief."}, {"raw": True}, {}]:
        assert main(["sample", *flags(model=folder, samples=2, json=True, device="cpu", **settings), "hi"]) == 0
        expected = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
        assert policy.generate(["hi", "ho"], samples=2, **settings)[:2] == expected
    forms = ["hi", [{"role": "user", "content": "hi"}], {"question": "hi"}]
    assert policy.generate(forms, temperature=0) == 3 * policy.generate("hi", temperature=0)
    assert len(set(policy.generate(["hi"] * 6))) > 3 and policy.generate([]) == []
    for prompts, settings, said in [
        (["a" * 5000], {}, "the model reads 4096 tokens"),
        ([""], {}, "empty prompt"),
        (forms[1], {}, "put one conversation in a list"),
        (["a"], {"temprature": 0}, "Did you mean temperature"),
        (["a"], {"temperature": -1}, "must be at least 0"),
    ]:
        with pytest.raises(UserError, match=said):
            policy.generate(prompts, **settings)


def test_read_metrics_and_load_name_what_is_missing(tmp_path):
    with pytest.raises(UserError, match="holds no metrics.jsonl"):
        nanorl.read_metrics(tmp_path)
    with pytest.raises(UserError, match="holds no config.json"):
        nanorl.load(tmp_path)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if BUILT_IN[name].source != "pairs"])
def test_a_loop_of_ones_own_is_the_run_that_train_makes(name, model, tmp_path):
    sizes = {"prompts_per_step": 4, "group_size": 3, "max_new_tokens": 12, "kl_coef": 0.1}
    teacher = model if BUILT_IN[name].teacher else None
    settings = fitting(sizes, {"algo": name, "data": ROWS, "eval_data": ROWS, "seed": 5, "teacher": teacher})
    out = train(model, tmp_path / "run", **settings)

    policy, hp = nanorl.load(model, device="cpu"), Hyperparameters(**sizes)
    source = nanorl.make_source(policy, ROWS, rewards.odd_share, hp, algo=BUILT_IN[name], seed=5)
    critic = policy.critic(1e-3) if BUILT_IN[name].critic else None
    start = nanorl.load(model, device="cpu").model
    trainer = Trainer(BUILT_IN[name], hp, policy.learner(1e-3), start, critic, teacher=start if teacher else None)
    for expected in metrics(out)[1:]:
        row = nanorl.step_metrics(trainer, trainer.step(source.collect(policy.model)))
        assert row == {key: expected[key] for key in row}
    policy.save(tmp_path / "own" / "model")
    torch.testing.assert_close(weights(tmp_path / "own"), weights(out), atol=0, rtol=0)


def test_a_source_of_pairs_gives_the_chosen_row_and_then_the_rejected_one(model, tmp_path):
    policy, hp = nanorl.load(model, device="cpu"), Hyperparameters(prompts_per_step=1)
    rows = [{"prompt": "Q", "chosen": "yes", "rejected": "no"}]
    batch = nanorl.make_source(policy, rows, hp=hp, algo="reward").collect(policy.model)
    assert [policy.tokenizer.decode(batch.tokens[row][batch.acted[row]].tolist()) for row in (0, 1)] == ["yes", "no"]
    with pytest.raises(UserError, match="differ in `scalar_head`"):
        Trainer(BUILT_IN["reward"], hp, policy.learner(0.0)).step(batch)


def test_a_policy_in_bf16_saves_its_small_updates_and_overwrites_nothing(model, tmp_path):
    policy = nanorl.load(model, dtype="bfloat16", device="cpu")
    before, learner = policy.model.norm.weight.detach().float(), policy.learner(1e-6)
    (loss := policy.model.norm.weight.sum()).backward()
    learner.step(loss)
    after = nanorl.load(policy.save(tmp_path), device="cpu").model.norm.weight
    torch.testing.assert_close(before - after, torch.full_like(before, 1e-6), atol=2e-7, rtol=0)
    with pytest.raises(UserError, match="not empty"):
        policy.save(tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "settings", "said"),
    [
        (GRPO, {"kl_coef": 0.1}, "needs a reference"),
        (PPO, {}, "needs a critic"),
        (GRPO, {}, "each prompt has only one"),
    ],
)
def test_a_trainer_refuses_to_go_on_without_a_part(algorithm, settings, said, model):
    trainer = Trainer(algorithm, Hyperparameters(**settings), nanorl.load(model, device="cpu").learner(0.0))
    with pytest.raises(UserError, match=said):
        trainer.step(Rollouts.of([Episode([1], completion=[3]), Episode([2], completion=[3])], CPU))


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("sft", {}, "source samples, and the trainer needs demonstrations"),
        ("remax", {}, "greedy baseline"),
        ("dapo", {}, "group filter"),
        ("grpo", {"temperature": 0.5}, "temperature 1.0, and the trainer needs 0.5"),
        ("grpo", {"kl_coef": 0.1}, "the very model that learns"),
        ("grpo", {"kl_in": "Loss"}, "must be one of reward, loss"),
        ("grpo", {"epochs": 0}, "at least 1"),
        ("grpo", {"temperature": -1}, "above 0"),
        ("grpo", {"dual_clip": 0.5}, "above 1"),
        ("grpo", {"kl_coef": 0.1, "kl_estimator": "k1"}, "expected gradient of zero"),
    ],
)
def test_a_trainer_that_does_not_fit_its_batch_is_refused(name, settings, said, model):
    policy = nanorl.load(model, device="cpu")
    source = nanorl.make_source(policy, ROWS, rewards.odd_share, Hyperparameters(max_new_tokens=4), algo="grpo")
    with pytest.raises(UserError, match=said):
        trainer = Trainer(BUILT_IN[name], Hyperparameters(**settings), policy.learner(0.0), reference=policy.model)
        trainer.step(source.collect(policy.model))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_learner_trains_the_policys_own_model_and_needs_a_backward_pass(dtype, model):
    policy = nanorl.load(model, dtype=dtype, device="cpu")
    net, before = policy.model, policy.model.norm.weight.clone()
    learner = policy.learner(0.1)
    loss = net.norm.weight.sum()
    with pytest.raises(UserError, match="loss.backward"):
        learner.step(loss)
    loss.backward()
    learner.step(loss)
    with pytest.raises(AttributeError, match="give policy.model"):
        token_logprobs(policy, Rollouts.of([Episode([1], completion=[2])], CPU))
    assert policy.model is net and (net.norm.weight < before).all()


@pytest.mark.parametrize("second", [[4, 5, 6], [1, 2], [1, 2, 3, 0], [9] * 7])
def test_episodes_with_different_prompts_never_share_one(second, model):
    net = nanorl.load(model, device="cpu").model
    episodes = [Episode([1, 2, 3], completion=[7, 8]), Episode(second, completion=[7, 8])]
    alone = [Rollouts.of([episode], CPU) for episode in episodes]
    expected = torch.cat([token_logprobs(net, batch)[0][batch.acted] for batch in alone])
    for batch in (Rollouts.of(episodes, CPU), Rollouts.join(alone)):
        torch.testing.assert_close(token_logprobs(net, batch)[0][batch.acted], expected)
        assert batch.groups == 2  # so neither is the other's baseline


def test_groups_of_different_sizes_are_not_compared_as_if_they_were_equal():
    batch = Rollouts.of([Episode([1], completion=[7])] * 3 + [Episode([2], completion=[7])], CPU)
    assert [len(part) for part in batch.split(2)] == [3, 1]
    with pytest.raises(UserError, match="different sizes"):
        batch.by_group(batch.score)


@pytest.mark.integration
def test_the_minimal_examples_first_gradient_is_train_pys(tmp_path, monkeypatch):
    class FirstStep(Exception):
        pass

    make_learner, make_source, seen = nanorl.Policy.learner, nanorl.make_source, {}

    def source(policy, prompts, reward, hp, algo):
        seen.update(prompts=prompts, hp=hp, start=policy.save(tmp_path / "start"))
        return make_source(policy, prompts, reward, hp, algo=algo)

    def learner(policy, *arguments, **adamw):
        def step(loss):
            raise FirstStep({name: parameter.grad for name, parameter in policy.model.named_parameters()})

        made = make_learner(policy, *arguments, **adamw)
        made.step = step
        return made

    monkeypatch.setattr(nanorl, "make_source", source)
    monkeypatch.setattr(nanorl.Policy, "learner", learner)
    with pytest.raises(FirstStep) as first:
        runpy.run_path(str(MINIMAL))

    data = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt} for prompt in seen["prompts"]])
    (tmp_path / "sums.py").write_text(
        "def exact(prompts, completions):\n"
        "    return [float(c == str(sum(map(int, p[:-1].split('+'))))) for p, c in zip(prompts, completions)]\n"
    )
    sizes = {name: getattr(seen["hp"], name) for name in ("prompts_per_step", "group_size", "max_new_tokens")}
    files = {"model": seen["start"], "data": data, "eval_data": data, "reward": f"{tmp_path / 'sums.py'}:exact"}
    # With no memory and no clipping, the first moment that AdamW saves is the gradient itself.
    one_update = {"steps": 1, "mini_batches": 1, "adam_beta1": 0, "max_grad_norm": 0, "eval_problems": 1}
    run(
        sys.executable,
        "train.py",
        *flags(algo="grpo", **sizes, **files, **one_update, device="cpu", out=tmp_path / "run"),
    )
    saved = load_file(tmp_path / "run" / "checkpoints" / "step-1" / "rank-0.safetensors")
    for name, gradient in first.value.args[0].items():
        assert (saved[f"policy/{name}/exp_avg"] - gradient).norm() < 1e-4 * gradient.norm(), name


@pytest.mark.slow
def test_the_minimal_example_learns():
    before, after = map(int, re.findall(r"accuracy \w+: (\d+)%", run(sys.executable, MINIMAL).stdout))
    assert before < 35 and after > 75


def test_the_minimal_example_is_short_and_its_loop_is_the_readmes():
    source = MINIMAL.read_text(encoding="utf-8")
    loop = source.partition("for step in")[2].partition("    learner.lr")[0]
    assert len(source.splitlines()) <= 50 and loop in (ROOT / "README.md").read_text(encoding="utf-8")[:3500]


@pytest.mark.parametrize(
    "path",
    [
        *(ROOT / "examples").glob("*.py"),
        *(ROOT / "lessons" / f"{name}.py" for name in ("lab", "worlds", "preferences", "verified_runs")),
        *(ROOT / "lessons").glob("1[6-9]_*/run.py"),
        ROOT / "lessons" / "12_tools" / "discover.py",
    ],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_the_examples_and_the_lessons_loop_use_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanorl"):
            names = {alias.name for alias in node.names}
            assert node.module.startswith("nanorl.losses") or (node.module == "nanorl" and names <= {*nanorl.__all__})
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or ast.unparse(node.value) in ("self", "super()")
            assert ast.unparse(node.value) != "nanorl" or node.attr in nanorl.__all__
