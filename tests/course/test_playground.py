"""The playground, in a real browser. Each number that it shows is compared with the library's."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch

from lessons import grading
from nanorl import Episode, Hyperparameters, Rollouts, with_advantages
from nanorl.losses import grpo, kl, ppo, reinforce


@pytest.fixture
def tab(visit):
    return visit(grading.COURSE / "playground.html")


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def slide(tab, **values):
    for name, value in values.items():
        tab.fill(f"#{name}", f"{value:g}")


def shown(tab, selector):
    texts = tab.locator(selector).all_text_contents()
    return [math.nan if text == "–" else float(text.replace("−", "-")) for text in texts]


def column(tab, section, number):
    return shown(tab, f"#{section} td:nth-child({number})")


def edit(tab, section, number, values):
    for box, value in zip(tab.locator(f"#{section} td:nth-child({number}) input").all(), values, strict=True):
        box.fill("" if math.isnan(value) else str(value))


def four_digits(expected):
    return pytest.approx(expected.flatten().tolist(), rel=6e-4, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize(("low", "high"), [(0.2, 0.2), (0.1, 0.45)])
def test_the_clipped_objective_its_gradient_and_its_curve(tab, low, high):
    hp = Hyperparameters(clip_low=low, clip_high=high)
    for advantage in (0.7, -0.4, 0):
        for ratio in (0.5, 0.85, 1, 1.3, 1.9):
            slide(tab, low=low, high=high, advantage=advantage, ratio=ratio)
            logp = tensor(math.log(ratio)).requires_grad_()
            objective = -ppo.clip(logp.exp(), tensor(advantage), hp)
            assert shown(tab, "#objective") == four_digits(objective)
            assert shown(tab, "#gradient") == four_digits(torch.autograd.grad(objective, logp)[0])
        corners = tab.get_attribute("#clipped", "points").split()
        x, y = tensor([[float(number) for number in corner.split(",")] for corner in corners]).T
        assert ((130 - y) / 53).tolist() == four_digits(-ppo.clip((x - 50) / 310, tensor(advantage), hp))


@pytest.mark.parametrize(("gamma", "lam"), [(1, 0.95), (0.9, 0), (0.8, 0.5), (1, 1)])
def test_returns_td_errors_and_gae(tab, gamma, lam):
    random = Random(0)
    reward, value = ([round(random.uniform(-1, 1), 2) for _ in range(6)] for _ in range(2))
    edit(tab, "gae", 2, reward)
    edit(tab, "gae", 3, value)
    slide(tab, **{"gamma": gamma, "lambda": lam})
    reward, value, mask = tensor([reward]), tensor([value]), torch.ones(1, 6, dtype=torch.bool)
    assert column(tab, "gae", 4) == four_digits(reinforce.reward_to_go(reward, mask, gamma))
    assert column(tab, "gae", 5) == four_digits(ppo.gae(reward, value, mask, gamma, 0))
    assert column(tab, "gae", 6) == four_digits(ppo.gae(reward, value, mask, gamma, lam))
    assert column(tab, "gae", 7) == four_digits(ppo.gae(torch.eye(6), torch.zeros(6, 6), mask, gamma, lam)[:, 0])


@pytest.mark.parametrize("beta", [0.2, 0.5, 2])
def test_the_best_policy_is_the_one_at_which_the_librarys_advantages_vanish(tab, beta):
    reward = [0.3, -0.2, 1.0, 1.4]
    edit(tab, "kl", 2, reward)
    slide(tab, beta=beta)
    reference, policy = tensor(column(tab, "kl", 3)), tensor(column(tab, "kl", 4))
    batch = Rollouts.of([Episode([0], 0, [0], reward=r) for r in reward], torch.device("cpu"), torch.float64)
    batch = replace(batch, old_logp=batch.per_token(policy.log()), ref_logp=batch.per_token(reference.log()))
    batch = with_advantages(reinforce.RLOO, batch, Hyperparameters(kl_coef=beta))
    assert batch.advantage.abs().max() < 2e-3 and float(policy.sum()) == pytest.approx(1, abs=1e-3)
    assert column(tab, "kl", 5) == pytest.approx(batch.total_reward()[0].tolist(), abs=2e-3)
    divergence = policy @ kl.k1(policy.log(), reference.log())
    expected = torch.stack([policy @ tensor(reward), divergence]).tolist()
    assert shown(tab, "#expected, #divergence") == pytest.approx(expected, abs=2e-3)


def assert_advantages(tab, rewards):
    group = tensor([rewards])
    for number, advantages in enumerate([reinforce.leave_one_out, grpo.group_advantages, reinforce.centred], 3):
        assert column(tab, "group", number) == four_digits(advantages(group).where(~group.isnan(), math.nan))


@pytest.mark.parametrize(
    "rewards", [[1, 0, 0.5, -2, 7, 0, 0, 3], [0.1] * 7, [2], [], [1e-6, 0, 0], [0, math.nan, 1, 1]], ids=str
)
def test_the_advantages_of_a_group_follow_its_rewards(tab, rewards):
    rewards = rewards + [math.nan] * (8 - len(rewards))
    edit(tab, "group", 2, rewards)
    assert_advantages(tab, rewards)


def test_each_button_fills_in_its_group(tab):
    for button in tab.locator("button").all():
        button.click()
        rewards = [float(reward) for reward in button.get_attribute("data-rewards").split()]
        assert_advantages(tab, rewards + [math.nan] * (8 - len(rewards)))


def test_back_and_a_reload_keep_the_controls_and_their_results(tab):
    def seen():
        return tab.locator("input").evaluate_all("all => all.map(x => x.value)"), tab.inner_text("body")

    defaults = seen()
    slide(tab, ratio=1.5, gamma=0.5, beta=1)
    tab.get_by_role("button", name="One is wrong").click()
    edit(tab, "kl", 2, [3, 2, 1, 0])
    chosen = seen()
    assert chosen != defaults and "ratio=1.5" in tab.url
    tab.goto("about:blank")
    tab.go_back()
    assert seen() == chosen
    tab.reload()
    assert seen() == chosen


@pytest.mark.parametrize("text", ["1/2", "0,5", "1e999"])
def test_text_that_is_no_decimal_is_refused(tab, text):
    box = tab.locator("#group input").nth(4)
    box.press_sequentially(text)
    assert box.input_value() == text and f"“{text}” is not a number" in tab.inner_text("#group")
    assert all(map(math.isnan, column(tab, "group", 4)))
    box.fill("0.5")
    assert "not a number" not in tab.inner_text("#group")
    assert_advantages(tab, [1, 0, 0, 0, 0.5] + [math.nan] * 3)


def test_on_a_phone_every_result_is_on_the_screen(tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    slide(tab, **{"gamma": 0.87, "lambda": 0.33, "beta": 0.1})
    edit(tab, "gae", 2, [-0.123, 0, 0, 0, 0, -1])
    assert max(tab.locator("td, output").evaluate_all("all => all.map(x => x.getBoundingClientRect().right)")) <= 390
    assert tab.locator("section").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")
