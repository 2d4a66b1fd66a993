"""The viewer, in a real browser. No test may cause an error in its console, or a request for anything but the page."""

import math
import shutil
from dataclasses import replace

import pytest

import nanorl
from nanorl.losses import kl
from nanorl.losses.built_in import BUILT_IN
from nanorl.report import logs, page
from nanorl.report.findings import findings, with_steps
from nanorl.run.cli import main
from tests.games import Parity
from tests.support import REWARDS, ROOT, metrics, samples, train, vowel_pairs, write_rows

SUMS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(10, 20) for b in range(30, 36)]


@pytest.fixture(scope="module")
def grpo(model, tmp_path_factory):
    settings = {"reward": (f"{REWARDS}:odd_share", "length@0.5"), "steps": 8, "eval_every": 2, "max_new_tokens": 6}
    return train(model, tmp_path_factory.mktemp("grpo"), data=SUMS, **settings, save_all_rollouts=True)


def click_on_step(tab, step, last_step):
    plot = tab.locator("#curves .plot").first
    box = plot.bounding_box()
    plot.click(position={"x": box["width"] * (38 + 234 * step / last_step) / 280, "y": box["height"] * 0.8})


def numbers_in_tooltip(tab):
    names, numbers = (tab.locator(f"#tooltip {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, map(float, numbers), strict=True))


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


@pytest.mark.parametrize("kind", ["grpo", "ppo", "dpo", "game"])
def test_the_numbers_on_the_page_are_those_that_the_loss_was_given(kind, model, tmp_path, visit):
    algorithm, seen = BUILT_IN.get(kind, BUILT_IN["ppo"]), {}

    def watched_loss(logp, batch, hp):
        if logp.requires_grad:
            seen.setdefault(batch.step, (batch, kl.ESTIMATORS[hp.kl_estimator](batch.old_logp, batch.ref_logp)))
        return algorithm.token_loss(logp, batch, hp)

    settings = {
        "grpo": {"data": SUMS, "kl_coef": 0.1},
        "ppo": {"data": SUMS, "kl_coef": 0.1},
        "dpo": {"reward": (), "data": vowel_pairs(tmp_path / "pairs.jsonl")},
        "game": {"reward": (), "env": Parity, "kl_coef": 0.1, "max_new_tokens": 60},
    }[kind]
    out = train(model, tmp_path / "run", algo=replace(algorithm, token_loss=watched_loss), steps=4, **settings)
    tab = visit(out / "report.html")
    click_on_step(tab, 3, 4)
    assert tab.inner_text("#step-number") == "3"

    batch, divergence = seen[3]
    columns = {"log-prob": batch.old_logp, "entropy": batch.old_entropy, "KL": divergence}
    columns |= {"advantage": batch.advantage} if kind != "dpo" else {}
    columns |= {"value": batch.old_value} if algorithm.critic else {}
    card = tab.locator("#groups .rollout").nth(1)  # the second row of the step's first group
    card.locator(".token").first.focus()
    for time in range(batch.prompt_length[1], batch.length[1]):
        shown = numbers_in_tooltip(tab)
        if batch.acted[1, time]:
            assert shown.pop("probability") == pytest.approx(math.exp(batch.old_logp[1, time]), rel=1e-3)
            assert shown.pop("turn's reward", 0) == pytest.approx(float(batch.turn_reward[1, time]))
            assert shown == pytest.approx({name: float(x[1, time]) for name, x in columns.items()}, rel=1e-5)
        else:
            assert not shown and tab.locator(".observation .token:focus").count() == 1
        tab.keyboard.press("ArrowRight")
    assert card.locator(".token").count() == batch.length[1] - batch.prompt_length[1] and divergence[1].any()

    for choice in tab.locator("#colours label").all():
        choice.click()
        assert tab.inner_text("#legend").startswith(choice.inner_text())
    assert tab.locator("#colours label").count() == len(columns)
    if kind == "dpo":
        assert texts(tab, "#groups .facts:first-child > b")[:2] == ["Chosen", "Rejected"]
    if kind == "game":
        speakers = [text.partition(" ·")[0] for text in card.locator(".speaker").all_text_contents()]
        assert speakers[:3] == ["Turn 1", "Observation", "Turn 2"]


@pytest.mark.parametrize("algo, colours", [("reward", []), ("sft", ["entropy", "probability"])])
def test_text_from_the_data_gets_only_the_numbers_that_it_has(algo, colours, model, tmp_path, visit):
    data = vowel_pairs(tmp_path / "pairs.jsonl") if algo == "reward" else SUMS
    out = train(model, tmp_path / "run", algo=algo, reward=(), data=data)
    assert main(["report", str(out), "--html", str(tmp_path / "page.html"), "--step", "2"]) == 0
    tab = visit(tmp_path / "page.html")
    assert tab.inner_text("#step-number") == "2"
    tab.locator("#groups .token").first.hover()
    assert texts(tab, "#colours label") == colours and "advantage" not in tab.inner_text("#groups")
    assert bool(numbers_in_tooltip(tab)) == bool(colours)


def test_a_tools_reply_is_set_apart(grpo, tmp_path, visit):
    out, tokens = shutil.copytree(grpo, tmp_path / "run"), {"text": ["1+1=", "2", " so 2"], "acted": [1, 0, 1]}
    write_rows(out / "samples.jsonl", [samples(grpo)[-1] | {"split": "train", "calls": [{}], "tokens": tokens}])
    tab = visit(nanorl.view(out).save(tmp_path / "page.html"))
    assert texts(tab, "#groups .completion > div") == ["Turn 11+1=", "Tool reply2", "Turn 2 so 2"]


def test_a_colour_follows_its_number_and_hovering_shows_it(grpo, visit):
    tab, lines = visit(grpo / "report.html"), [line for line in samples(grpo) if line["step"] == 8][:12]
    largest = max(abs(line["advantage"]) for line in lines)
    for line, card in zip(lines, tab.locator("#groups .rollout").all(), strict=True):
        token = card.locator(".token").first
        token.hover()
        assert numbers_in_tooltip(tab)["advantage"] == line["tokens"]["advantage"][0]
        tint, strength = (token.evaluate(f"t => t.style.getPropertyValue('--{x}')") for x in ("tint", "strength"))
        assert tint == ("var(--negative)" if line["advantage"] < 0 else "var(--positive)")
        assert float(strength[:-1]) == pytest.approx(100 * abs(line["advantage"]) / largest, abs=0.6)
        assert "odd_share" in card.inner_text() and "× 0.5" in card.inner_text()


def test_sorting_filtering_and_searching(grpo, visit):
    tab, lines = visit(grpo / "report.html"), [line for line in samples(grpo) if line["split"] == "train"]
    cards = tab.locator("#groups .rollout")
    tab.check("#every-step")
    assert cards.count() == len(lines) == 96

    rewards, lengths = [line["reward"] for line in lines], [len(line["tokens"]["text"]) for line in lines]
    for order, reward in {"best": max(rewards), "worst": min(rewards)}.items():
        tab.select_option("#sort", order)
        assert float(texts(tab, "#groups .reward")[0]) == pytest.approx(reward, abs=1e-3)
    for order, length in {"longest": max(lengths), "shortest": min(lengths)}.items():
        tab.select_option("#sort", order)
        assert cards.first.locator(".token").count() == length
    tab.select_option("#sort", "truncated")
    assert "truncated" in cards.first.inner_text()

    digits = lines[0]["prompt"][:3]  # with a +, which a pattern would take for an operator
    for control, value, expected in [
        ("#least-reward", "0.11", sum(reward >= 0.11 for reward in rewards)),
        ("#most-reward", "0.11", sum(reward <= 0.11 for reward in rewards)),
        ("#least-length", "4", sum(length >= 4 for length in lengths)),
        ("#most-length", "4", sum(length <= 4 for length in lengths)),
        ("#search", digits, sum(digits in line["prompt"] for line in lines)),
    ]:
        tab.fill(control, value)
        assert 0 < cards.count() == expected < 96
        tab.fill(control, "")
    tab.select_option("#ending", "truncated")
    assert 0 < cards.count() == sum(not line["finished"] for line in lines) < 96


def test_the_keyboard_reaches_a_step_a_token_and_the_dark_theme(grpo, visit):
    tab = visit(grpo / "report.html")
    light = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") != light
    for target, key in [("#step", "ArrowLeft"), (".token", "End")]:
        presses = (tab.keyboard.press("Tab") or tab.locator(f"{target}:focus").count() for _ in range(30))
        assert any(presses)
        tab.keyboard.press(key)
    line = next(line for line in samples(grpo) if line["step"] == 7)
    assert numbers_in_tooltip(tab)["log-prob"] == line["tokens"]["logp"][-1]
    tab.keyboard.press("Escape")
    assert tab.is_hidden("#tooltip")


def test_a_held_out_answer_is_shown_at_every_evaluation(grpo, visit):
    tab = visit(grpo / "report.html")
    tab.select_option("#problem", "2")
    lines = [line for line in samples(grpo) if (line["split"], line["group"]) == ("eval", 2)]
    assert texts(tab, "#answers .facts:first-child > b") == [f"Step {step}" for step in (0, 2, 4, 6, 8)]
    assert list(map(float, texts(tab, "#answers .reward"))) == pytest.approx([x["reward"] for x in lines], abs=1e-3)
    assert texts(tab, "#answers .prompt .text") == [lines[0]["prompt"]]


TEXTS = {  # what was written -> what the page shows
    "</script><script>alert(1)</script><!--<script>": None,
    '<img src="missing.png" onerror="alert(1)"><b>&amp; $data ${script}': None,
    "שלום مرحبا": None,
    "a\x00\x1b[2J\r\x9b\u2028b\n\tc": "aU+0000U+001B[2JU+000DU+009BU+2028b\n\tc",
    "\u202eevil": "U+202Eevil",
    "half \ufffd \ud83d, whole 🙂": "half \ufffd U+D83D, whole 🙂",
}


@pytest.mark.parametrize("form", ["tokens", "text", "notebook"])
def test_whatever_was_written_stays_text(form, grpo, tmp_path, visit):
    out = shutil.copytree(grpo, tmp_path / "<i>&run", ignore=shutil.ignore_patterns("checkpoints", "model"))
    lines = []
    for group, text in enumerate(TEXTS):
        line = samples(grpo)[-1] | {"split": "train", "group": group, "prompt": text, "completion": text, "gold": text}
        line |= {"rewards": {text: 1.0}, "extras": {text: text}, "tokens": {"text": [text], "acted": [1]}}
        line["calls"] = [{"arguments": {"x": math.nan}}]
        lines.append({name: value for name, value in line.items() if name != "tokens" or form != "text"})
    write_rows(out / "samples.jsonl", lines + [line | {"split": "eval"} for line in lines])
    if form == "notebook":
        (tmp_path / "cell.html").write_text('<meta charset="utf-8">' + nanorl.view(out)._repr_html_(), "utf-8")
        tab = visit(tmp_path / "cell.html").frames[1]
    else:
        tab = visit(nanorl.view(out).save(tmp_path / "page.html"))
    expected = [shown or text for text, shown in TEXTS.items()]
    assert texts(tab, "#groups .action .text") == texts(tab, "#groups .prompt .text") == expected
    assert tab.locator("img, i, .text b").count() == 0 and tab.inner_text("h1").endswith("<i>&run")
    directions = tab.locator("#groups .action .text").evaluate_all("all => all.map(x => getComputedStyle(x).direction)")
    assert directions == ["ltr", "ltr", "rtl", "ltr", "ltr", "ltr"]
    tab.fill("#search", "</SCRIPT>")
    assert tab.locator("#groups .rollout").count() == 1 and tab.locator(".match").count() == (form != "text")


def test_findings_are_marked_where_they_arose_even_if_they_have_passed(grpo, tmp_path, visit):
    out = shutil.copytree(grpo, tmp_path / "run")
    rows = [{"step": n, "reward": 0.5, "kl": 5.0 * (100 <= n < 130), "truncated": float(n >= 150)} for n in range(200)]
    write_rows(out / "metrics.jsonl", rows)
    log = logs.read(out)
    dated = {finding.kind: (step, holds) for finding, step, holds in with_steps(log) if finding.level == "alarm"}
    assert dated == {"kl_blow_up": (101, False), "truncation": (157, True)}  # 8 of the last 15 steps
    assert [d.finding.kind for d in with_steps(log) if d.holds] == [finding.kind for finding in findings(log)]

    tab = visit(nanorl.view(out, step=2).save(tmp_path / "page.html"))
    assert tab.inner_text("#step-number") == "2" and "An alarm that has passed" in tab.inner_text("#findings")
    assert tab.locator("figure", has_text="KL to the").locator(".marker").get_attribute("data-step") == "101"
    truncation = tab.locator(".finding", has_text="step 157").inner_text()
    assert "53% of answers are cut off at the 6-token limit in steps 143-157" in truncation
    assert "At step 199: 100% of answers" in truncation
    tab.get_by_role("button", name="step 157").click()
    assert tab.inner_text("#step-number") == "8"  # the nearest that has rollouts


def test_a_long_runs_page_stays_small_and_says_what_it_left_out(grpo, tmp_path, visit, monkeypatch):
    out = shutil.copytree(grpo, tmp_path / "run")
    lines = [line for line in samples(grpo) if line["step"] == 1]
    write_rows(out / "samples.jsonl", [line | {"step": step} for step in range(1, 2001) for line in lines])
    first = metrics(grpo)[1]
    write_rows(out / "metrics.jsonl", [first | {"step": step} for step in range(1, 2001)])
    monkeypatch.setattr(page, "FILE_BYTES", 500_000)
    assert main(["report", str(out), "--html", str(tmp_path / "page.html"), "--step", "778"]) == 0
    tab = visit(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 800_000 and "of the 2,000 steps" in tab.inner_text("#count")
    assert tab.inner_text("#step-number") == "778"
    assert tab.evaluate("index.runs[0].train.steps") == sorted([*range(1, 2001, 32), 778, 2000])
    tab.check("#every-step")
    shown = tab.locator("#groups .group").count()
    tab.get_by_role("button", name="Show more").click()
    assert tab.locator("#groups .group").count() > shown


def test_a_run_of_the_first_release_opens_with_what_it_has(tmp_path, visit):
    assert main(["report", str(ROOT / "tests/fixtures/format-1"), "--html", str(tmp_path / "new" / "page.html")]) == 0
    tab = visit(tmp_path / "new" / "page.html")
    click_on_step(tab, 1, 2)
    assert texts(tab, "#groups .prompt .text") == ["86+93="] and tab.locator("#groups .rollout").count() == 2
    assert tab.is_hidden("#colours") and tab.locator("#answers .rollout").count() == 2


def test_the_logs_of_other_libraries_open_as_curves_and_findings(public_data, tmp_path, visit):
    paths = [path for path in (public_data.parent / "logs").iterdir() if path.suffix != ".md"]
    assert len(paths) == 4
    for number, path in enumerate(paths):
        tab, log = visit(nanorl.view(path).save(tmp_path / f"{number}.html")), logs.read(path)
        assert tab.locator("#curves polyline").count() > 0 and tab.is_hidden("#rollouts")
        assert all(finding.evidence in tab.text_content("main") for finding in findings(log))
        tab.locator("#curves .plot").first.click()


def test_several_runs_get_the_table_and_a_choice(model, grpo, tmp_path, visit):
    unstarted = train(model, tmp_path / "other", data=SUMS, steps=0)
    tab = visit(nanorl.view([grpo, unstarted]).save(tmp_path / "page.html"))
    assert texts(tab, "#table th, #table td") == sum(nanorl.compare([grpo, unstarted]).cells(), [])
    tab.select_option("#run", "1")
    assert tab.inner_text("h1") == "other" and tab.is_hidden("#rollouts") and tab.is_visible("#held-out")


def test_the_page_is_never_written_over_another_kind_of_file(grpo, capsys):
    assert main(["report", str(grpo), "--html", str(grpo / "metrics.jsonl")]) == 2
    with pytest.raises(nanorl.UserError, match="ends in .html"):
        nanorl.view(grpo).save(grpo)
    assert "ends in .html" in capsys.readouterr().err and len(metrics(grpo)) == 9
