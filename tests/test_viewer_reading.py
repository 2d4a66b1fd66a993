"""The viewer as a reader meets it: whole answers, plain words, a phone, the keyboard, and every kind of run."""

import json
import os
import shutil
import tracemalloc
from unittest import mock

import pytest

import nanorl
from nanorl.report import curves, excerpt, logs, page
from tests.games import Parity
from tests.support import ROOT, SMOLLM, metrics, resume, samples, train, train_without_curves, write_rows
from tests.test_viewer import SUMS, numbers_in_tooltip, texts

pytestmark = pytest.mark.integration
PHONE = {"width": 390, "height": 800}
PAIRS = ROOT / "data" / "preferences.jsonl"


@pytest.fixture(scope="module")
def resumed(model, tmp_path_factory):
    out = train(model, tmp_path_factory.mktemp("resumed"), data=SUMS, steps=2, eval_every=2, eval_problems=3)
    return resume(out, data=SUMS, steps=4)


@pytest.fixture
def copy(resumed, tmp_path):
    return shutil.copytree(resumed, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "model"))


@pytest.fixture
def with_lines(copy, visit):
    """Opens a run whose only group has these changes to its lines."""

    def with_lines(*changes):
        line = next(line for line in samples(copy) if line["split"] == "train")
        write_rows(copy / "samples.jsonl", [line | change for change in changes])
        return visit(nanorl.view(copy).save(copy / "report.html"))

    return with_lines


def off_the_screen(tab, selector):
    assert tab.locator(selector).count()
    script = "all => all.filter(x => x.getBoundingClientRect().right > innerWidth).map(x => x.textContent)"
    return tab.locator(selector).evaluate_all(script)


@pytest.mark.parametrize("algo", ["dpo", "reward"])
def test_a_pair_is_shown_whole_with_its_margin(algo, model, tmp_path, visit):
    settings = {"algo": algo, "reward": (), "data": PAIRS, "eval_data": PAIRS, "steps": 2}
    out = train(model, tmp_path / "run", **settings, prompts_per_step=12, max_new_tokens=80, save_all_rollouts=True)
    lines = [line for line in samples(out) if (line["split"], line["step"]) == ("train", 2)]
    assert any("".join(line["tokens"]["text"]).startswith("y weigh the same.") for line in lines)
    margins = [chosen["reward"] - rejected["reward"] for chosen, rejected in zip(lines[::2], lines[1::2], strict=True)]

    as_first_released = [{name: x for name, x in line.items() if not name.startswith("shared_")} for line in lines]
    for number, saved in enumerate([lines, as_first_released]):
        write_rows(out / "samples.jsonl", saved)
        tab = visit(nanorl.view(out).save(tmp_path / f"{number}.html"))
        shown = [text.partition("<|")[0] for text in texts(tab, "#groups .completion")]
        assert shown == [line["completion"] for line in lines]
        assert list(map(float, texts(tab, "#groups .margin"))) == pytest.approx(margins, rel=0.05) and any(margins)
        tab.fill("#search", "They weigh")
        assert tab.locator("#groups .rollout").count() == 1 and tab.locator(".match").count() == len("y weigh")


@pytest.mark.parametrize(
    ("reward", "shown"), [(1.2000000000000002, "1.2"), (1.1999999999999997, "1.2"), (1 / 3, "0.333")]
)
def test_the_filter_agrees_with_the_cards(reward, shown, with_lines):
    tab = with_lines(*({"reward": x, "rewards": {"f": x}} for x in (0, reward, 2, None)))
    tab.fill("#least-reward", shown)
    tab.fill("#most-reward", shown)
    assert texts(tab, "#groups .reward") == [shown] and tab.is_hidden("#refused")
    tab.fill("#most-reward", "")
    tab.locator("#most-reward").press_sequentially("1/2")
    assert tab.input_value("#most-reward") == "1/2" and tab.is_visible("#refused")


@pytest.mark.parametrize("rewards", [["100.2", "100.4", "250.5"], ["1000000.5", "1000000.25"], ["0.50001", "0.50002"]])
def test_rewards_have_enough_digits_to_tell_a_group_apart(rewards, with_lines):
    tab = with_lines(*({"reward": float(x), "rewards": {"f": float(x)}} for x in rewards))
    assert [float(x) for x in texts(tab, "#groups .reward")] == pytest.approx(list(map(float, rewards)), rel=3e-7)
    assert len(set(texts(tab, "#groups .reward"))) == len(rewards) and f"f reward: {rewards[0]}" in tab.inner_text(
        "#groups"
    )


def test_extras_and_tool_calls_are_shown_and_searched(with_lines):
    call = {"name": "look_up", "arguments": {"word": "otter"}, "result": "no such word", "failed": True, "turn": 1}
    tab = with_lines({"extras": {"judge": "too vague"}}, {"calls": [call]}, {})
    assert texts(tab, ".call") == ['Tool call of turn 1, which failedlook_up({"word":"otter"}) → no such word']
    for words in ("too vague", "otter"):
        tab.fill("#search", words)
        assert [words in text for text in texts(tab, "#groups .rollout")] == [True]


def test_a_first_look_explains_the_colours_the_groups_and_the_rewards(with_lines):
    said = with_lines({"reward": 0, "rewards": {"answer": 0}}).locator("#rollouts")
    assert (
        "Blue tokens are pushed up" in said.inner_text() and "answer reward: 0" in said.locator("#groups").inner_text()
    )
    assert "first group, and the groups with its best and its worst answer" in said.inner_text()
    assert "the reward called “answer” gave 0" in said.inner_text() and "margin" not in said.inner_text()
    said.get_by_label("entropy").check()
    assert "pushed up" not in said.inner_text() and "less sure" in said.inner_text()


class Scoreless(Parity):
    def step(self, action):
        _, _, is_over, _, info = super().step(action)
        return "The end." if is_over else "Again.", float(is_over), is_over, False, info


def test_a_game_shows_every_reply_and_reward_and_its_info(model, tmp_path, visit):
    out = train(model, tmp_path, reward=(), env=Scoreless, steps=1, max_new_tokens=40, save_all_rollouts=True)
    lines = [line for line in samples(out) if line["split"] == "train"]
    assert {line["finished"] for line in lines} == {True, False}
    for line, card in zip(lines, visit(out / "report.html").locator("#groups .rollout").all(), strict=True):
        paid = [text.partition("reward ")[2] for text in texts(card, ".action .speaker") if "reward" in text]
        assert list(map(float, paid)) == [turn["reward"] for turn in line["turns"]]
        replies = texts(card, ".observation .text")
        assert all(turn["observation"] in reply for turn, reply in zip(line["turns"], replies, strict=True))
        assert f"info planned: {line['info']['planned']:g}" in card.inner_text()
        assert "info note: no number" in card.inner_text()


def test_back_and_a_reload_keep_the_controls_and_their_results(resumed, visit):
    def seen():
        controls = tab.locator("input, select").evaluate_all("all => all.map(x => [x.value, x.checked])")
        return controls, texts(tab, "#step-number, #legend, #groups, #answers")

    tab = visit(resumed / "report.html")
    defaults = seen()
    tab.fill("#step", "1")
    tab.fill("#search", "+3")
    tab.select_option("#sort", "worst")
    tab.select_option("#problem", "2")
    tab.fill("#least-length", "2")
    tab.get_by_role("radio", name="entropy").check()
    chosen = seen()
    assert chosen != defaults and all(part in tab.url for part in ("step=2", "search=%2B3", "sort=worst"))
    tab.goto("about:blank")
    tab.go_back()
    assert seen() == chosen
    tab.reload()
    assert seen() == chosen
    tab.evaluate("location.hash = 'step=x&sort=<b>&run=9&problem=99&colour=constructor'")
    tab.reload()
    assert seen() == defaults


def test_the_keys_work_on_a_chart_and_after_a_click_on_a_token(with_lines, resumed, visit):
    tab = with_lines({"tokens": {"text": list("abcd"), "acted": [1] * 4, "logp": [-1, -2, -3, -4]}})
    tab.locator("#groups .token").nth(1).click()
    tab.keyboard.press("ArrowRight")
    assert numbers_in_tooltip(tab)["log-prob"] == -3

    tab = visit(resumed / "report.html")
    for key in ("Tab", "Tab", "ArrowLeft", "ArrowLeft"):
        tab.keyboard.press(key)
    assert float(texts(tab, "#curves output")[0]) == pytest.approx(metrics(resumed)[2]["reward"], rel=5e-3)
    tab.keyboard.press("Enter")
    assert tab.inner_text("#step-number") == "2"


def test_a_comparison_shows_alarms_and_fits_a_phone(copy, resumed, tmp_path, visit):
    config = json.loads((copy / "config.json").read_text(encoding="utf-8"))
    config["settings"] |= {"system_prompt": "a_long_name_" * 9, "lr": 0.5, "temperature": 0.5, "weight_decay": 0.125}
    (copy / "config.json").write_text(json.dumps(config), encoding="utf-8")
    write_rows(copy / "metrics.jsonl", [row | {"kl": 5.0} for row in metrics(copy)])
    tab = visit(nanorl.view([resumed, copy]).save(tmp_path / "page.html"))
    assert "kl blow up (step 2)" in tab.inner_text("#alarms") and tab.locator("#alarms li").count() == 1
    for size in ({"width": 1366, "height": 768}, PHONE):
        tab.set_viewport_size(size)
        assert off_the_screen(tab, "td, .key, .key output, select, button, input, .rollout") == []
    tab.click("#alarms button")
    tab.reload()
    assert tab.inner_text("h1") == "run" and "Needs action" in tab.inner_text("#findings")

    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save, mock.patch.object(curves, "replacing"):
        curves.draw(logs.read_all([resumed, copy]), tmp_path / "figure.png", only=["reward"])
    figure = save.call_args.args[0]
    figure.draw_without_rendering()
    assert 0 <= figure.legends[0].get_window_extent().x0 < figure.legends[0].get_window_extent().x1 <= figure.bbox.x1


def test_a_resumed_run_has_each_step_once(resumed, visit):
    tab = visit(resumed / "report.html")
    assert texts(tab, "#answers .facts:first-child > b") == ["Step 0", "Step 2", "Step 4"] and tab.is_hidden(
        "#unfinished"
    )
    tab.check("#every-step")
    steps = [f"Step {line['step']}" for line in samples(resumed) if line["split"] == "train"]
    assert [text.partition(",")[0] for text in texts(tab, "#groups h3")] == steps[::3] and len(set(steps)) == 4


def test_a_run_in_progress_says_so_and_a_reload_follows_it(copy, visit):
    rows, lines = metrics(copy), samples(copy)
    write_rows(copy / "metrics.jsonl", rows[:3])
    with write_rows(copy / "samples.jsonl", [line for line in lines if line["step"] <= 2]).open("a") as file:
        file.write('{"step": 3, "spl')
    tab = visit(nanorl.view(copy).save(copy / "report.html", small=True))
    assert "not finished" in tab.inner_text("#unfinished") and tab.is_visible("#unfinished")
    tab.select_option("#sort", "best")

    write_rows(copy / "metrics.jsonl", rows)
    write_rows(copy / "samples.jsonl", lines)
    before = (copy / "report.html").read_bytes()
    with mock.patch.object(os, "fsync", side_effect=OSError), pytest.raises(OSError):
        nanorl.view(copy).save(copy / "report.html")
    assert (copy / "report.html").read_bytes() == before
    nanorl.view(copy).save(copy / "report.html")
    tab.reload()
    assert tab.is_hidden("#unfinished") and tab.inner_text("#step-number") == "4" and tab.input_value("#sort") == "best"


def test_a_small_page_parses_only_the_lines_that_it_holds(copy, monkeypatch):
    line = next(line for line in samples(copy) if line["split"] == "train")
    saved = write_rows(copy / "samples.jsonl", [line | {"step": step} for step in range(1, 2001)])
    monkeypatch.setattr(page, "SMALL_BYTES", saved.stat().st_size // 50)
    with mock.patch.object(excerpt, "json", wraps=json) as watched:
        nanorl.view(copy).save(copy / "report.html", small=True)
    assert 10 < sum(b"tokens" in call.args[0] for call in watched.loads.call_args_list) <= 40


def test_a_page_takes_only_a_few_times_its_size_in_memory(copy):
    line = next(line for line in samples(copy) if line["split"] == "train")
    write_rows(copy / "samples.jsonl", [line | {"step": 1 + row // 16} for row in range(3200)])
    viewer = nanorl.view(copy)
    tracemalloc.start()
    saved = viewer.save(copy / "report.html")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * saved.stat().st_size


def test_samples_that_another_program_has_saved_again_give_the_same_lines(copy):
    def lines():
        excerpts = excerpt.excerpts_of(copy / "samples.jsonl", {"train": 10**6, "eval": 10**6}, None)
        return [each.lines(step) for each in excerpts.values() for step in each.places]

    before = lines()
    text = "".join(json.dumps(line, sort_keys=True) + "\r\n\r\n" for line in samples(copy))
    (copy / "samples.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert before and lines() == before


@pytest.mark.parametrize("damaged", [b"\xff\x00\n", b'{"step": 9, "split": "train", "group": 0, "pro\n'])
def test_a_damaged_line_is_named(damaged, copy):
    count = len(samples(copy))
    with (copy / "samples.jsonl").open("ab") as file:
        file.write(damaged)
    with pytest.raises(nanorl.UserError, match=f"samples.jsonl line {count + 1} is damaged"):
        nanorl.view(copy).save(copy / "report.html")


def test_a_real_chat_models_tool_calls_are_shown(tmp_path, visit):
    """The model copies the form of a call from the examples in its prompt."""
    examples = []
    for a, b in [(31, 12), (17, 23), (45, 14)]:
        examples += [{"role": "user", "content": f"What is {a}*{b}?"}]
        examples += [{"role": "assistant", "content": f"<<{a}*{b}={a * b}>>{a * b}"}]
    rows = [
        {"prompt": [*examples, {"role": "user", "content": f"What is {a}*19?"}], "answer": a * 19} for a in (37, 53)
    ]
    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 20, "eval_greedy": False}
    settings = {"data": rows[:1], "eval_data": rows[1:], "tools": ("calculator",), "temperature": 0.3, "lora_rank": 1}
    out = train_without_curves(model=SMOLLM, out=tmp_path, device="cpu", **sizes, **settings)
    tab = visit(out / "report.html")
    assert texts(tab, "#groups .prompt .speaker") == ["user", "assistant"] * 3 + ["user"]
    card = tab.locator("#groups .rollout").first
    assert texts(card, ".observation .text")[0] == "703>>" and "37*19" in texts(card, ".call")[0]
    assert "1007" in texts(tab, "#answers .call")[0]
