"""The environments, the class of tools and the judge in examples/."""

import http.server
import json
import runpy
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import nanorl
from examples import judge, wordle
from examples.counter import Counter
from nanorl import UserError, sampler
from tests.support import ROOT, SMOLLM, metrics, random_model, samples, train

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [
        ("apple", "apple", "GGGGG"),
        ("paper", "apple", "YYGY-"),
        ("sheep", "horse", "YYY--"),
        ("eerie", "queen", "YY---"),
    ],
)
def test_wordle_marks_a_repeated_letter_only_as_often_as_the_secret_has_it(guess, secret, marks):
    assert "".join({"green": "G", "yellow": "Y", "grey": "-"}[mark] for mark in wordle.marks(guess, secret)) == marks


def test_wordle_pays_for_each_green_place_once():
    game = wordle.Wordle()
    game.reset(0, {"word": "house"})
    steps = [game.step(action) for action in ["Mouse!", "mouse", "house or horse", "It is HOUSE."]]
    assert [step[1] for step in steps] == pytest.approx([0.4, 0, 0, 0.6])
    assert [step[2] for step in steps] == [False, False, False, True]
    assert steps[0][0] == "m grey, o green, u green, s green, e green"
    assert {len(word) for word in wordle.WORDS.split()} == {5}


def test_wordle_trains(model, tmp_path):
    out = train(model, tmp_path, env=f"{EXAMPLES}/wordle.py:Wordle", steps=1, max_new_tokens=400)
    assert metrics(out)[-1]["turns"] > 4 and metrics(out)[-1]["env/won"] == 0


def test_each_seed_is_a_fresh_puzzle_with_the_tasks_own_score(model, tmp_path):
    pytest.importorskip("reasoning_gym")
    from examples.fresh_puzzles import chain_sum

    puzzle = chain_sum()
    question, _ = puzzle.reset(3)
    answer = eval(question.rpartition(":")[2].strip(" ="))
    assert puzzle.step(f"{answer}\n")[1:3] == (1.0, True) and puzzle.step(str(answer + 1))[1] < 0.1
    out = train(model, tmp_path, recipe=EXAMPLES / "fresh_puzzles.toml", reward=(), max_new_tokens=40)
    assert len({row["prompt"] for row in samples(out)}) == 5 + 3


def test_each_episode_has_its_own_tools_and_is_paid_by_get_reward(tmp_path):
    """The sampler is made to write two calls that add 3, and then to stop."""
    policy = nanorl.load(random_model(tmp_path / "model", eos_token_id=256), device="cpu")
    script = policy.tokenizer.encode('<tool_call>{"name": "add", "arguments": {"amount": 3}}</tool_call>' * 2) + [256]
    act = sampler.Row.act

    def scripted(row, token, logp):
        act(row, script[sum(row.episode.acted)], logp)

    class InOneThread(Counter):
        def __getattribute__(self, name):
            state = object.__getattribute__(self, "__dict__")
            if name == "target":  # read in reset and in get_reward
                assert state.setdefault("thread", threading.get_ident()) == threading.get_ident()
            return object.__getattribute__(self, name)

        def add(self, amount: int):
            return super().add(amount) if self.target else None

    def value(environments):
        return [counter.value for counter in environments]

    rows = [{"prompt": [{"role": "user", "content": "Hello. "}], "target": target} for target in (6, 7)]
    hp = nanorl.Hyperparameters(prompts_per_step=2, group_size=3, max_new_tokens=400)
    source = nanorl.make_source(policy, rows, (value, 0), hp, algo="grpo", tools=InOneThread)
    with mock.patch.object(sampler.Row, "act", scripted):
        source.collect(policy.model)
    seen = {
        (log["prompt"][0]["content"], log["reward"], log["rewards"]["value"], *(c["result"] for c in log["calls"]))
        for log in (episode.log for episode in source.episodes)
    }
    assert seen == {
        ("Hello. Bring the counter to 6.", 1, 6, "3", "6"),
        ("Hello. Bring the counter to 7.", 0, 6, "3", "6"),
    }


@pytest.mark.parametrize(
    "data", [None, [{"prompt": "Hi. ", "target": n} for n in range(2, 9)], [{"target": 2}, {"target": 3}]]
)
def test_the_class_trains_with_and_without_data(data, model, tmp_path):
    out = train(model, tmp_path, tools=f"{EXAMPLES}/counter.py:Counter", data=data)
    last = metrics(out)[-1]
    assert last["grad_norm"] > 0 and last["rewards/environment"] == 0 and "tools/used" in last
    assert all("Bring the counter to" in row["prompt"] for row in samples(out))


def test_a_class_that_fails_is_named_with_the_seed(model, tmp_path):
    class Broken(Counter):
        def get_reward(self):
            return "1"

    with pytest.raises(UserError, match="the reward environment returned .* with the seed 0"):
        train(model, tmp_path, tools=Broken)
    with pytest.raises(UserError, match="needs a reset method"):
        nanorl.Config(tools=type("Unready", (), {"get_reward": Counter.get_reward}))
    with pytest.raises(UserError, match="Counter, with the seed 0 and data row .: reset raised ValueError"):
        train(model, tmp_path / "other", tools=Counter, data=[{"target": "x"}, {"target": "y"}])


def test_trl_takes_the_same_class(tmp_path, monkeypatch):
    import datasets
    import transformers
    import trl

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4, "max_steps": 1}
    trainer = trl.GRPOTrainer(
        model,
        args=trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], save_strategy="no", **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Hi. "}], "target": 4}] * 2),
        processing_class=tokenizer,
        environment_factory=Counter,
    )
    trainer.train()
    assert [tool.__name__ for tool in trainer.tools] == ["add"]
    assert [counter.target for counter in trainer.environments] == [4, 4]
    assert trainer.state.log_history[-1]["rewards/Counter/mean"] == 0


@pytest.fixture
def endpoint(monkeypatch):
    """A loopback server. It refuses each request `refusals` times, and then gives the answer's length as its grade."""
    state = SimpleNamespace(refusals=2, status=429, seen=[], now=0, most=0, lock=threading.Lock())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked = json.loads(body["messages"][-1]["content"])
            with state.lock:
                state.seen.append(asked)
                state.now += 1
                state.most = max(state.most, state.now)
                refused = state.seen.count(asked) <= state.refusals
            time.sleep(0.02)
            with state.lock:
                state.now -= 1
            is_ours = self.path == "/v1/chat/completions" and self.headers["Authorization"] == "Bearer key"
            self.send_response(state.status if refused else 200 if is_ours else 404)
            self.end_headers()
            reply = f"It says 'Grade: 10'.\nGrade: **{len(asked['answer'])}**"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        for name, value in {"JUDGE_URL": url, "JUDGE_MODEL": "m", "JUDGE_API_KEY": "key", "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(judge, "FIRST_WAIT", 0.001)
        monkeypatch.setattr(judge, "AT_ONCE", 3)
        yield state
        server.shutdown()


def test_the_judge_retries_and_keeps_to_its_limit(endpoint):
    grades = judge.judge(["Q"] * 12, ['"' * length for length in range(12)])
    assert grades == [length / 10 for length in range(11)] + [None]  # 11 is no grade
    assert len(endpoint.seen) == 3 * 12 and 1 < endpoint.most <= 3


def test_a_run_learns_from_the_judge_and_is_saved_if_it_stays_away(endpoint, model, tmp_path):
    assert metrics(train(model, tmp_path / "a", reward=judge.judge, max_new_tokens=8))[-1]["grad_norm"] > 0
    for status, tries in [(429, judge.TRIES), (401, 1)]:
        endpoint.refusals, endpoint.status, endpoint.seen = 99, status, []
        with pytest.raises(UserError, match=f"the reward judge raised HTTPError: HTTP Error {status}"):
            train(model, tmp_path / str(status), reward=judge.judge, eval_problems=1)
        assert len(endpoint.seen) == tries


def test_the_comparison_of_algorithms_trains_with_the_tiny_models_defaults(model):
    from_start = runpy.run_path(str(ROOT / "benchmarks" / "compare.py"))["from_start"]
    settings = {"algo": "distill", "teacher": model}
    config, default = from_start(model, **settings), nanorl.Config(**settings)
    assert (config.model, config.lr, config.group_size) == (str(model), default.lr, default.group_size)
