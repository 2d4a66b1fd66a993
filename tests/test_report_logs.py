"""Other libraries' logs: the four public ones, and made-up ones in the forms that people paste."""

import gzip
import json
import random
import re
import textwrap

import pytest

from nanorl import UserError
from nanorl.report import glossary, logs
from nanorl.report.findings import findings
from nanorl.run.cli import main
from tests.support import CASES, ROOT

VERL = [
    {"step": 0, "val-core/a/b-c/acc/mean@8": 0.25, "val-core/other/acc/mean@8": 0.5},
    *(
        {
            "step": n,
            "critic/score/mean": -0.125 * n,
            "actor/ppo_kl": 2.5e-05,
            "my/own-metric": 1234567,
            "actor/lr": 1e-06,
        }
        for n in (1, 2)
    ),
]
TRL = [{"loss": -0.5, "reward": 0.25 * n, "rewards/tidy/mean": 1e-07, "mine": 3.0, "epoch": n / 4} for n in (1, 2)]


def read(tmp_path, content):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return logs.read(tmp_path / "log")


def verl_text(value="np.float64({})"):
    lines = [" - ".join(f"{k}:{value.format(x) if k != 'step' else x}" for k, x in row.items()) for row in VERL]
    noise = ["{'lr': 1e-06, 'name': 'x', 'steps': 3}", "2026-01-02 10:00:00 INFO saving", " 50%|###| 1/2 [00:01]"]
    return "".join(
        f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line}\n{other}\n" for line, other in zip(lines, noise, strict=True)
    )


def folded(text, width):
    return "\n".join(line[i : i + width] for line in text.splitlines() for i in range(0, len(line), width))


def wrapped(text, width):
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def said(log):
    return {finding.kind: f"{finding.level}: {finding.evidence}" for finding in findings(log)}


@pytest.mark.parametrize("value", ["np.float64({})", "{}"])
def test_verls_lines_are_the_same_however_a_terminal_wrapped_them(value, tmp_path):
    steps = read(tmp_path, verl_text(value)).steps
    assert steps[0] == {"step": 0, "eval/accuracy": 0.25, "eval/mean@8": 0.25, "val-core/other/acc/mean@8": 0.5}
    assert steps[2] == {"step": 2, "reward": -0.25, "drift": 2.5e-05, "my/own-metric": 1234567, "lr": 1e-06}
    for width in range(45, 170):
        for text in (folded(verl_text(value), width), wrapped(verl_text(value), width)):
            assert read(tmp_path, text).steps == steps, text


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: "\n".join(map(json.dumps, rows)),
        lambda rows: "\r".join(f" 50%|##| 1/2 [00:01<00:01]{row}" for row in rows),
        lambda rows: "\n".join(str({name: str(x) for name, x in row.items()}) for row in rows),
        lambda rows: folded("\n".join(map(str, rows)), 23),
        lambda rows: "\r\n".join(map(str, rows)).encode("utf-16"),
        lambda rows: gzip.compress(json.dumps(rows, indent=2).encode()),
        lambda rows: json.dumps({"epoch": 1, "log_history": [row | {"step": n} for n, row in enumerate(rows, 1)]}),
        lambda rows: "\n".join(map(str, [{"min": 1}, *rows, {"train_runtime": "9", "epoch": 0.5}])),
    ],
)
def test_trls_records_in_any_form(form, tmp_path):
    log = read(tmp_path, form(TRL))
    log.steps[1].pop("train_runtime", None)
    assert log.source == "TRL" and len(log.steps) == 2
    assert log.steps[1] == {
        "step": 2,
        "loss": -0.5,
        "reward": 0.5,
        "rewards/tidy": 1e-07,
        "mine": 3,
        "data_passes": 0.5,
    }


def test_a_checkpoint_folder_a_restart_and_a_nan(tmp_path, capsys):
    rows = [{"step": 1, "loss": 1, "grad_norm": 2}, {"step": 1, "loss": 3}, {"step": 2, "grad_norm": float("nan")}]
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    assert main(["report", "--json", str(tmp_path)]) == 0
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed["steps"] == [{"step": 1, "loss": 3, "grad_norm": 2}, {"step": 2, "grad_norm": None}]
    assert printed["findings"][0]["kind"] == "skipped_steps"


@pytest.mark.parametrize(
    "content", ["", "hello\nstep:1\n", '{"prompt": "a", "answer": 1}', b"\x89PNG\x00\xff", "[" * 9999]
)
def test_a_file_without_metrics_gets_a_clear_error(content, tmp_path):
    with pytest.raises(UserError, match="found no metrics in"):
        read(tmp_path, content)


def test_noise_is_seldom_taken_for_a_trend_and_a_trend_is_seen():
    def kinds(slope, seed):
        noise = random.Random(seed)
        rows = [{"step": n, "reward": slope * n + noise.gauss(0, 0.1), "reward/std": 0.5} for n in range(1, 41)]
        return said(logs.Log("", rows)).keys()

    assert sum("reward_flat" in kinds(0, seed) for seed in range(200)) >= 194
    assert all("reward_rose" in kinds(0.015, seed) for seed in range(50))


@pytest.mark.parametrize(
    ("row", "alarms"),
    [
        (lambda n: {"reward": min(n / 20, 1), "rewards/accuracy_reward/mean": min(n / 20, 1), "entropy": 1 / n}, []),
        (lambda n: {"critic/score/mean": 1, "critic/score/min": 1, "critic/score/max": 1}, []),
        (
            lambda n: {"critic/score/mean": 0, "critic/score/min": 0, "critic/score/max": 0},
            ["reward_flat", "tied_groups"],
        ),
        (lambda n: {"reward": 1, "kl": 0.001 if n < 9 else float("inf"), "learning_rate": 1e-6}, ["skipped_steps"]),
        (lambda n: {"reward": 1e308 * (-1) ** n}, []),
    ],
    ids=["solved in TRL", "solved in verl", "dead in verl", "infinite KL", "huge"],
)
def test_a_solved_run_is_told_from_a_dead_one(row, alarms, tmp_path):
    log = read(tmp_path, "\n".join(json.dumps(row(n)) for n in range(1, 80)))
    assert [finding.kind for finding in findings(log) if finding.level == "alarm"] == alarms


@pytest.mark.parametrize(
    ("row", "alarms"),
    [
        (lambda n: {"reward": 0.8 if n < 40 else 0.1}, {"reward_fell"}),
        (
            lambda n: {"reward": 0.3, "eval/accuracy": 0.3, "eval/reward": 0.3, "entropy": 1 / n},
            {"reward_flat", "entropy_collapse"},
        ),
        (lambda n: {"reward": n / 80, "length": n, "truncated": n / 200}, {"length_growth"}),
        (lambda n: {"reward": n % 2 + n / 200, "length": n, "truncated": 0}, set()),
    ],
    ids=["fall", "collapse", "growth up to the limit", "growth with a rise in reward that is not yet proven"],
)
def test_what_goes_wrong_over_time_is_an_alarm(row, alarms):
    log = logs.Log("", [{"step": n} | row(n) for n in range(1, 80)])
    assert {finding.kind for finding in findings(log) if finding.level == "alarm"} == alarms


def test_other_output_neither_hides_nor_changes_a_figure(tmp_path):
    lines = "step:1 - a:None - b:[1, 2] - critic/score/mean:677\n100\n" + "-" * 80
    assert read(tmp_path, lines).steps == [{"step": 1, "reward": 677}]
    summary = "{'optim': {'lr': 1e-06}}\nwandb: actor/entropy 0.5\nwandb: training/global_step 7"
    assert read(tmp_path, summary).steps == [{"step": 7, "entropy": 0.5}]
    assert read(tmp_path, 2 * '{"step": 5, "data": {"actor/entropy": 2}}\n').steps == [{"step": 5, "entropy": 2}]
    quoted = textwrap.indent(folded(verl_text(), 50), "> ")
    assert read(tmp_path, quoted).steps == read(tmp_path, verl_text()).steps


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_coloured_log_opens_in_any_usual_encoding(encoding, tmp_path):
    text = f"café\n{verl_text()}".replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding)).steps == read(tmp_path, verl_text()).steps


def report_of(path, capsys, *words):
    assert main(["report", str(path), *words]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_a_rewards_name_is_not_taken_for_its_range(capsys):
    text = report_of(CASES / "logs" / "two_point_reward.log", capsys)
    assert "of answers are right" not in text and "does not say whether they are all right or all wrong" in text


def test_a_reward_that_is_never_earned_is_an_alarm_even_without_its_spread(tmp_path):
    text = (CASES / "logs" / "never_earned.log").read_text(encoding="utf-8")
    stuck = said(read(tmp_path, text))["reward_stuck"]
    assert stuck.startswith("alarm: rewards/strict_format_reward_func is 0") and "never earned" in stuck
    assert said(read(tmp_path, text.replace("strict_format", "tidy")))["reward_stuck"].startswith("alarm")
    assert said(read(tmp_path, text.replace("strict_format", "penalty")))["reward_stuck"].startswith("note")


def test_a_gradient_of_zero_is_not_blamed_on_the_learning_rate(tmp_path, capsys):
    path = CASES / "logs" / "zero_gradient.log"
    text = report_of(path, capsys)
    assert "Needs action - The gradient is 0, though rewards differ" in text and "learning_rate" not in text
    all_tied = path.read_text(encoding="utf-8").replace('zero_std": 0.1', 'zero_std": 1.0')
    assert said(read(tmp_path, all_tied)).keys() == {"tied_groups", "reward_flat"}


@pytest.mark.parametrize(
    ("name", "figures"), [("trl_ppo.log", "kl/sequence 2.00 -> 1,024"), ("old_verl.log", "kl 0.30 -> 2.40")]
)
def test_a_kl_that_explodes_is_shown(name, figures, tmp_path, capsys):
    text = report_of(CASES / "logs" / name, capsys, "--out", str(tmp_path / "figure.svg"))
    assert figures in text and "Needs action - The KL to the starting model" in text
    assert "KL to the reference" in (tmp_path / "figure.svg").read_text(encoding="utf-8")


def test_metrics_that_are_not_understood_are_listed_and_one_that_explodes_comes_first(tmp_path, capsys):
    calm = {f"calm_{n}": 1 for n in range(11)}
    rows = [{"reward": 1, **calm, "divergence": 2**n} for n in range(8)]
    read(tmp_path, "\n".join(map(json.dumps, [*rows, {"on_its_own": 1}])))
    text = report_of(tmp_path / "log", capsys)
    assert "divergence (1.00 -> 128), calm_0" in text and text.endswith("calm_8, and 3 more that --json lists")
    listed = json.loads(report_of(tmp_path / "log", capsys, "--json"))["not_understood"]
    assert listed == [{"metric": name} for name in (*calm, "divergence", "on_its_own")]


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        (lambda n: {"kl": 5}, "kl_blow_up", "assumes that the log's names mean"),
        (lambda n: {"loss": 1 / n, "epoch": n}, "loss", "assumes supervised training"),
        (lambda n: {"objective/kl": 99}, "kl_blow_up", "assuming that answers are under 99 tokens"),
        (lambda n: {f"critic/score/{x}": 1 for x in ("min", "mean", "max")}, "tied_groups", "guesses to be 0 to 1"),
        (lambda n: {"critic/advantages/max": 1.5}, "largest_advantage", "assuming that these are groups of 4"),
    ],
)
def test_a_finding_that_rests_on_a_guess_says_so(row, kind, words, tmp_path):
    assert words in said(read(tmp_path, "\n".join(json.dumps(row(n)) for n in range(1, 9))))[kind]


def test_no_finding_speaks_of_a_figure_that_the_log_lacks(tmp_path):
    rows = [{"response_length/mean": 10 * n, "actor/ppo_kl": 0.9} for n in range(1, 20)]
    found = said(read(tmp_path, "\n".join(map(json.dumps, rows))))
    assert "Reward" not in found["length_growth"] and "clipped" not in found["large_updates"]


def test_an_idle_rank_is_an_alarm():
    rows = [{"step": n, "balance/after_min": 100, "balance/after_max": 300} for n in range(1, 4)]
    assert said(logs.Log("", rows))["rank_imbalance"].startswith("alarm: The least loaded rank has 67% fewer")


def test_the_docs_page_and_explain_come_from_the_glossary(capsys):
    assert (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8") == glossary.page() + "\n"
    for name in ("drift", "actor/ppo_kl", "ppo_kl"):
        assert main(["report", "--explain", name]) == 0
        assert "within one batch" in capsys.readouterr().out
    assert glossary.explain("rewards/tidy/std").startswith("rewards/NAME/std")
    assert "dual clip" in glossary.explain("actor/pg_clipfrac_lower")
    assert main(["report", "--explain", "entrophy"]) == 2 and "Did you mean entropy" in capsys.readouterr().err


def test_every_finding_is_documented_and_names_a_real_lesson():
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "nanorl" / "report").glob("*_rules.py"))
    assert all((ROOT / "lessons" / name).is_dir() for name in re.findall(r'"(\d\d_\w+)"', code))
    page = (ROOT / "docs" / "report.md").read_text(encoding="utf-8")
    assert [kind for kind in re.findall(r'Finding\(\s*"(\w+)"', code) if f"`{kind}`" not in page] == []


PUBLIC = {
    "trl_grpo.log": {
        "truncation": "alarm: 53% of answers are cut off at the 256-token limit",
        "reward_stuck": "alarm: rewards/formatting_reward is stuck near -1.94",
        "no_clipping": "fine: The clip ratios are 0. That is expected with one update per batch",
        "sampler_gap": "0.084 to 0.090 nats a token. The importance weights that correct for this reach their cap of 2",
        "reward_flat": "note: Reward went from 1.51",
    },
    "verl_dapo_tools.log": {
        "largest_advantage": "3.75, is (n - 1) / sqrt(n) for n = 16",
        "small_drift": "fine: ppo_kl is 2e-05. It is the drift within one batch",
        "slowest_phase": "generation takes 50%",
        "too_few_steps": "2 logged steps are too few to judge a trend",
        "resampled_best": "understates pass@30",
    },
    "verl_grpo_gsm8k_summary.log": {
        "largest_advantage": "groups of 5",
        "train_above_eval": "Training reward is 0.90, and validation 0.64. The first is sampled",
        "entropy_low": "Entropy is 0.05",
        "mfu": "MFU is 6.5%",
        "throughput": "2,092 tokens/s is per GPU, and counts prompts too. With 8 GPU",
        "rate_rounded": "printed as 0.0, which may be rounding",
    },
    "tldr_ppo.log": {
        "epochs": "on-policy. Drift and clipping grow with each epoch, as they should: drift 0.0000, 0.0058, 0.0111, "
        "0.0156; clipped 0.0%, 5.1%, 10.1%, 14.0%"
    },
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_log_is_read_rightly_under_any_name_and_at_any_width(name, public_data, tmp_path):
    text = (public_data.parent / "logs" / name).read_text(encoding="utf-8")
    log = read(tmp_path, text)
    assert {
        kind: said(log).get(kind) for kind, words in PUBLIC[name].items() if words not in said(log).get(kind, "")
    } == {}
    for width in (40, 61, 67, 80, 120, 211):
        assert read(tmp_path, folded(text, width)).steps == log.steps, width
    assert main(["report", str(tmp_path / "log"), "--out", str(tmp_path / "figure.png")]) == 0
    assert (tmp_path / "figure.png").stat().st_size > 10_000
