"""The command line: its ways in, its errors, and sample.py."""

import http.server
import json
import shutil
import socket
import sys
import threading
from dataclasses import fields

import pytest
from torch.distributed.run import get_args_parser

from nanorl import Config, learner
from nanorl.pretrained import Pretrained
from nanorl.run.cli import main
from nanorl.support.console import flag, printable
from tests.support import QUICK, ROOT, assert_identical_runs, flags, logits, metrics, run, torchrun, train


@pytest.mark.parametrize("entry", ["train.py", "-m nanorl train"])
@pytest.mark.integration
def test_torchrun_does_what_the_function_does(entry, model, tmp_path):
    said = run(*torchrun(), *entry.split(), *flags(**QUICK | {"quiet": False}, model=model, out=tmp_path / "a"))
    assert_identical_runs(tmp_path / "a", train(model, tmp_path / "b"))
    assert said.stdout.count("=' -> ") == 6 and "step/s" in said.stderr  # answers before and after, and the bar


def test_torchrun_passes_every_flag_on():
    for field in fields(Config):
        for words in ([flag(field.name), "1"], [flag(f"no_{field.name}")]):
            assert get_args_parser().parse_args(["train.py", *words]).training_script_args == words


@pytest.mark.integration
def test_it_trains_without_triton_unix_modules_a_network_or_a_utf8_locale(tmp_path):
    script = (
        "import socket, sys\n"
        "sys.modules.update(dict.fromkeys(['triton', 'fcntl', 'resource', 'nanorl.kernels', 'transformers']))\n"
        "socket.socket.connect = None\n"
        "import nanorl.run.cli\n"
        "sys.exit(nanorl.run.cli.main())"
    )
    settings = flags(data=ROOT / "data" / "questions.jsonl", steps=2, max_new_tokens=8, start_accuracy=0)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    run(sys.executable, "-c", script, "train", *settings, "--prompts-per-step", 2, env=ascii_only, cwd=tmp_path)
    (out,) = (tmp_path / "runs").iterdir()
    assert metrics(out)[-1]["step"] == 2 and (out / "curves.png").is_file()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train --algo a2c", "Choose sft, reinforce"),
        ("train --algo none.py", "there is no file"),
        (f"train --algo {ROOT}/tests/rewards.py", "must set ALGORITHM"),
        ("train --task chess", "Choose addition"),
        ("train --steps many", "invalid int value"),
        ("train --lr -1", "--lr must be at least 0"),
        ("train --lr nan", "finite number"),
        ("train --temperature 0", "--temperature must be above 0"),
        ("train --dtype float8", "one of auto, float32, bfloat16"),
        ("train --device tpu", "--device must be"),
        ("train --device cuda:63", "torch finds"),
        ("train --kl-coeff 1", "Did you mean --kl-coef"),
        ("train --top-k 5", "no setting --top-k"),
        ("train --algo grpo --gae-lambda 0.5", "does nothing with --algo grpo"),
        ("train --data none.jsonl", "cannot read"),
        ("train --reward best", "file.py:function, module:function or the folder"),
        ("train --reward answer@high", "must be a number"),
        ("train --recipe none", "Choose gsm8k-granite-lora, gsm8k-llama-1b"),
        ("train --model ./none/at/all", "there is no model folder"),
        ("train --model .", "holds no config.json"),
        ("train --resume", "needs --out"),
        ("train --resume --out none", "holds no run"),
        ("train --max-new-tokens 5000", "no room for a prompt"),
        ("train --max-prompt-tokens 2", "no row is left"),
        ("sample hello", "give --model"),
        ("sample --model x", "either a prompt"),
        ("fly", "expected train, sample or report"),
    ],
)
def test_a_mistake_exits_with_status_2_and_leaves_nothing(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err and not list(tmp_path.iterdir())


def refused_by_hub(port, tmp_path, name="owner/name"):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    said = run(sys.executable, "train.py", "--model", name, env=env | {"HF_HUB_OFFLINE": "0"}, status=2).stderr
    assert "Traceback" not in said and len(said.splitlines()) <= 3, said
    return said


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        assert "give --model a folder" in refused_by_hub(closed.getsockname()[1], tmp_path)


def test_a_gated_model(tmp_path):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "it is gated. Accept its licence" in refused_by_hub(server.server_port, tmp_path)
        server.shutdown()


def test_a_revision_is_asked_for_and_a_wrong_one_is_named(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "no branch, tag or commit called v2" in refused_by_hub(server.server_port, tmp_path, "owner/name@v2")
        server.shutdown()
    assert "/owner/name/resolve/v2/config.json" in asked


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("config.json", b'{"model_type": "t5"}', "'t5' is not supported"),
        ("model.safetensors", b"version https://git-lfs", "missing or cut off"),
        ("tokenizer.json", b"{", "cannot read tokenizer.json"),
    ],
)
def test_a_broken_model_folder_leaves_no_run(name, content, said, model, tmp_path, capsys):
    (shutil.copytree(model, tmp_path / "model") / name).write_bytes(content)
    assert main(["train", *flags(model=tmp_path / "model", out=tmp_path / "run")]) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_recipe_sets_defaults_and_flags_override_it(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfalgo = "dapo"\r\nclip-high = 0.5\r\nlr = 1\r\ndata = "a.jsonl"')
    config = Config(recipe=tmp_path / "mine.toml", lr=2)
    assert (config.clip_high, config.lr, config.dynamic_sampling) == (0.5, 2, True)
    assert config.data == str(tmp_path / "a.jsonl")


def test_a_dry_run_shows_the_data_and_the_memory_and_trains_nothing(model, tmp_path, capsys):
    data = ROOT / "data" / "questions.jsonl"
    assert main(["train", *flags(model=model, data=data, out=tmp_path / "run", dry_run=True)]) == 0
    said = capsys.readouterr().out
    for part in ("11 training rows", "A café sells", "reward answer gives 1.0", "memory for each rank"):
        assert part in said
    assert not (tmp_path / "run").exists()


def test_too_little_memory_names_the_flag_to_change(model, tmp_path, capsys, monkeypatch):
    huge = flags(model=model, prompts_per_step=10**5, max_new_tokens=4000, sampler_rows=10**6, dry_run=True)
    assert main(["train", *huge]) == 0
    advice = capsys.readouterr().out.partition("will not fit. Try these, in this order: ")[2]
    assert advice.startswith(
        "--lora-rank 8, in a new run; lower --prompts-per-step, in a new run; lower --sampler-rows"
    )

    monkeypatch.setattr(learner.Learner, "step", lambda self, loss: loss.new_empty(2**55))
    assert main(["train", *flags(**QUICK, model=model, out=tmp_path)]) == 1
    assert "out of memory. Try these, in this order: " in capsys.readouterr().err


def sampled(capsys, *words, **settings):
    assert main(["sample", *flags(**settings), *words]) == 0
    return capsys.readouterr().out


def test_sample_streams_the_text_that_json_reports(model, capsys):
    rows = list(map(json.loads, sampled(capsys, "hi", model=model, samples=3, seed=4, json=True).splitlines()))
    assert len({row["text"] for row in rows}) == 3
    assert sampled(capsys, "hi", model=model, samples=3, seed=4) == "---\n".join(
        printable(row["text"]) + "\n" for row in rows
    )
    assert printable("\x1b[2J\r") == "\\x1b[2J\\x0d"


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}], ids=str)
def test_greedy_samples_report_log_probs_at_temperature_one(greedy, model, capsys):
    row, source = (
        json.loads(sampled(capsys, "hi", model=model, max_new_tokens=5, json=True, **greedy)),
        Pretrained(model),
    )
    best = logits(source.load(), source.tokenizer.encode("hi") + row["tokens"])[1:-1].log_softmax(-1).max(-1)
    assert (row["tokens"], row["logprobs"]) == (best.indices.tolist(), pytest.approx(best.values.tolist(), abs=1e-5))


def test_sample_evaluates_a_run_folder_as_the_run_did(model, tmp_path):
    last = metrics(train(model, tmp_path, task="addition", eval_samples=4))[-1]
    settings = {name: QUICK[name] for name in ("reward", "max_new_tokens", "eval_problems")}
    words = flags(model=tmp_path, task="addition", samples=4, json=True, **settings)
    figures = json.loads(run(sys.executable, "sample.py", *words).stdout)
    for name in ("problems", "accuracy", "pass@4", "reward", "length"):
        assert figures[name] == last[f"eval/{name}"]
