"""examples/from_scratch.py against the library, on the same samples."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nanorl
from examples import from_scratch as scratch
from nanorl.loop import weighted_loss
from nanorl.lora import add_adapters
from nanorl.losses.grpo import GRPO
from nanorl.pretrained import Pretrained
from tests.families import NARROW, random_family
from tests.support import CPU, ROOT, logits

SOURCE = Path(scratch.__file__).read_text()
LAYERS = {  # the library stacks q, k and v
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "mlp.up": ["shared_mlp.input_linear"],
    "mlp.down": ["shared_mlp.output_linear"],
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite") / "model"
    return random_family(folder, "granitemoehybrid", **NARROW, eos_token_id=256, logits_scaling=0.2)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(scratch, "DEVICE", CPU)
    torch.manual_seed(0)


def adapter_weights(model, library):
    """Each LoRA matrix of the library, with the script's matrices that make it up."""
    for ours, theirs in zip(model.layers, library.blocks, strict=True):
        for name, parts in LAYERS.items():
            yield theirs.get_submodule(name).lora_a, [ours.get_submodule(part).a.weight for part in parts]
            yield theirs.get_submodule(name).lora_b, [ours.get_submodule(part).b.weight for part in parts]


def twins(folder):
    """The same model twice. B is not zero, or A would have no gradient."""
    model, library = scratch.load_model(folder), Pretrained(folder).load()
    add_adapters(library, nanorl.LoRA(scratch.LORA_RANK, scratch.LORA_ALPHA))
    with torch.no_grad():
        for whole, parts in adapter_weights(model, library):
            whole.copy_(torch.cat([part.normal_(std=0.01) for part in parts]))
    return model, library


def assert_same_logits_and_gradient(model, library, prompts, rewards):
    completions = scratch.sample(model, prompts, scratch.GROUP_SIZE)
    episodes, theirs = [], []
    for row, (completion, reward) in enumerate(zip(completions, rewards, strict=True)):
        group = row // scratch.GROUP_SIZE
        episodes.append(scratch.Episode(prompts[group], completion[: 3 + row], reward))  # of unequal lengths
        theirs.append(nanorl.Episode(prompts[group], group, completion[: 3 + row], reward=reward))

    tokens = episodes[-1].prompt + episodes[-1].completion
    with torch.no_grad():
        ours = model(torch.tensor([tokens]), {}, last=len(tokens))[0]
        torch.testing.assert_close(ours, logits(library, tokens), atol=1e-3, rtol=1e-4)

    scratch.add_gradient(model, episodes)
    hp = GRPO.with_defaults(nanorl.Hyperparameters(group_size=scratch.GROUP_SIZE, kl_coef=0.0))
    batch = nanorl.with_advantages(GRPO, nanorl.Rollouts.of(theirs, CPU), hp)
    logp, entropy = nanorl.token_logprobs(library, batch)
    batch = replace(batch, old_logp=logp.detach(), weight=GRPO.weights(batch, hp))
    weighted_loss(GRPO, logp, entropy, batch, hp).sum().backward()
    for whole, parts in adapter_weights(model, library):
        difference = torch.cat([part.grad for part in parts]) - whole.grad
        assert difference.norm() < 1e-3 * whole.grad.norm()


def test_logits_and_gradient_are_the_librarys(small, monkeypatch):
    monkeypatch.setattr(scratch, "GROUP_SIZE", 3)
    monkeypatch.setattr(scratch, "MAX_NEW_TOKENS", 12)
    prompts = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 8, 7, 6]]
    assert_same_logits_and_gradient(*twins(small), prompts, [1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0])


@pytest.mark.slow
def test_granites_prompt_logits_and_gradient_are_the_librarys(monkeypatch):
    monkeypatch.setattr(scratch, "GROUP_SIZE", 3)
    monkeypatch.setattr(scratch, "MAX_NEW_TOKENS", 5)
    source = Pretrained(scratch.MODEL)
    tokenizer = scratch.Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    questions = [question for question, _ in scratch.all_problems()]
    prompts = [tokenizer.encode(scratch.CHAT_TEMPLATE.format(question=question)).ids for question in questions]
    assert len({len(prompt) for prompt in prompts}) == 1
    assert prompts[0] == source.tokenizer.encode_prompt([{"role": "user", "content": questions[0]}])
    assert_same_logits_and_gradient(*twins(source.folder), prompts[:1], [1.0, 0.0, 0.0])


def test_each_token_is_drawn_from_its_own_rows_distribution_while_other_rows_finish(small, monkeypatch):
    """The sampler's probabilities, from the KV cache, are those of the library's pass over the whole text."""
    model, library = twins(small)
    monkeypatch.setattr(scratch, "MAX_NEW_TOKENS", 6)
    draw, seen = torch.multinomial, []

    def often_stopping(probabilities, count):
        seen.append(probabilities)
        return draw(probabilities + 0.4 * F.one_hot(torch.tensor(256), 259), count)

    monkeypatch.setattr(torch, "multinomial", often_stopping)
    prompts = [[1, 2, 3], [4, 5, 6]]
    completions = scratch.sample(model, prompts, 6)
    assert len({len(completion) for completion in completions}) > 3
    assert all(256 not in each[:-1] and (each[-1] == 256 or len(each) == 6) for each in completions)
    for time, probabilities in enumerate(seen):
        texts = [prompts[row // 6] + each[:time] for row, each in enumerate(completions) if len(each) > time]
        expected = torch.stack([logits(library, text)[-1].softmax(-1) for text in texts])
        torch.testing.assert_close(probabilities, expected)


@pytest.mark.parametrize(
    ("text", "reward"),
    [("105 + 33 = 138\n138 - 2 = **136**.", 1), ("136, or 137", 0), ("-136", 0), ("1.136", 0), ("1136", 0), ("", 0)],
)
def test_the_reward_reads_the_last_number(text, reward):
    assert scratch.reward(text, 136) == reward


def test_a_completion_is_scored_by_its_own_problem_and_only_if_it_finished(small, monkeypatch):
    tokenizer = scratch.Tokenizer.from_file(str(small / "tokenizer.json"))
    seven, nine = tokenizer.encode("7").ids, tokenizer.encode("9").ids
    monkeypatch.setattr(scratch, "sample", lambda *_: [seven + [256], nine + [256], nine + [256], nine])
    episodes = scratch.attempt(scratch.load_model(small), tokenizer, [("3 + 4", 7), ("4 + 5", 9)], 2)
    assert [episode.reward for episode in episodes] == [1, 0, 1, 0]
    assert ["4 + 5" in tokenizer.decode(episode.prompt) for episode in episodes] == [False, False, True, True]


def test_the_whole_script_learns_with_a_small_model(small, monkeypatch, capsys):
    """A random model cannot calculate, so it is paid for a token from the first third of the vocabulary."""
    attempt = scratch.attempt

    def easier(*arguments, **keywords):
        return [each._replace(reward=float(each.completion[0] < 86)) for each in attempt(*arguments, **keywords)]

    settings = {"STEPS": 12, "HELD_OUT": 100, "MAX_NEW_TOKENS": 1, "LEARNING_RATE": 0.01}
    settings |= {"CHAT_TEMPLATE": "{question}", "attempt": easier}
    for name, value in settings.items():
        monkeypatch.setattr(scratch, name, value)
    monkeypatch.setattr(scratch, "snapshot_download", lambda *_, **__: small)
    scratch.main()
    before, after = map(int, re.findall(r"held out, \w+ training: (\d+)%", capsys.readouterr().out))
    assert after > before + 15


def test_it_is_short_stands_alone_and_points_to_files_that_exist():
    assert len(SOURCE.splitlines()) <= 300
    imports = [
        ast.unparse(node) for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert not re.search("nanorl|transformers", "\n".join(imports))
    paths = re.findall(r"nanorl/[\w./]+", SOURCE)
    assert paths and all((ROOT / path).exists() for path in paths)
