"""SFT, pairs, reward models and RL prompts get the same tokens, and rewards read all that the model wrote."""

import json
import shutil
from itertools import compress

import pytest
import torch
import transformers

import nanorl
from nanorl import UserError
from nanorl.pretrained import Chat, Pretrained
from tests.internals import given_episodes, prompt_ids, reward_model_scores
from tests.support import CASES, SMOLLM, metrics, random_model, samples, train, write_rows
from tests.variants import edit, sentencepiece_style, variant

TOKENS, DATA = CASES / "tokens", CASES / "data"
TURNS, THINK = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
ADDS_BLOCK = "{% if '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}"  # as Qwen3's does
STRIPS = "{{ m.content.split('</think>')[-1] }}"  # as DeepSeek-R1's does
ASKED = "<|im_start|>user\nDouble 2.<|im_end|>\n<|im_start|>assistant\n"


def template(answer="{{ m.content }}", opening=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}"
        + opening
        + "{% endif %}"
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    out = tmp_path_factory.mktemp("models")
    plain = random_model(out / "plain", eos_token_id=256)
    variant(plain, out / "chat", TURNS, template=template(), eos="<|im_end|>")
    variant(plain, out / "adds_think_block", TURNS, THINK, template(ADDS_BLOCK), "<|im_end|>")
    variant(plain, out / "strips_reasoning", TURNS, THINK, template(STRIPS, "<think>"), "<|im_end|>")
    variant(plain, out / "special_think", THINK, says=["<think>", "3", "</think>", "7", "<|end|>"])
    variant(plain, out / "own_token", ["<verdict>"])
    variant(plain, out / "own_token_chat", [*TURNS, "<verdict>"], template=template(), eos="<|im_end|>")
    variant(plain, out / "base_with_template", [*TURNS, "<|spare_1|>", "<|spare_2|>"], template=template())
    variant(plain, out / "student", rows=264)
    variant(plain, out / "teacher_with_two_more_tokens", plain=THINK, rows=264)
    sentencepiece_style(plain, out / "sentencepiece")
    sentencepiece_style(plain, out / "adds_eos", adds_eos=True)
    questions = "{% for m in messages %}<s>[Q] {{ m.content }} [A]{% endfor %}"
    sentencepiece_style(plain, out / "not_legacy", questions, legacy=False)
    edit(variant(plain, out / "short") / "config.json", max_position_embeddings=400)
    return out


def ids(policy, text):
    """With every special token real."""
    return policy.tokenizer.backend.encode(text, add_special_tokens=False).ids


def whole(episode):
    return episode.prompt + episode.completion


def acted(episode):
    return list(compress(episode.completion, episode.acted))


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


@pytest.mark.parametrize("algo", ["sft", "dpo", "reward"])
@pytest.mark.parametrize(
    ("name", "file", "settings", "text"),
    [
        ("chat", "templated_pairs", {"raw": True}, ASKED + "4<|im_end|>"),
        (
            "adds_think_block",
            "reasoning_pairs",
            {},
            ASKED + "<think>Doubling means adding 2 to itself.</think>4<|im_end|>",
        ),
        (
            "strips_reasoning",
            "reasoning_pairs",
            {},
            ASKED + "<think>Doubling means adding 2 to itself.</think>4<|im_end|>",
        ),
        ("chat", "begun_pairs", {}, ASKED + "The result is 4<|im_end|>"),
        ("plain", "long_pairs", {"system_prompt": "Hm."}, "Hm.\n\nDouble 2.When you double it, you get 4.<|end|>"),
    ],
)
def test_a_chosen_answer_has_the_same_tokens_for_every_algorithm(name, file, settings, text, algo, models):
    policy = nanorl.load(models / name)
    chosen, *_ = given_episodes(policy, TOKENS / f"{file}.jsonl", algo, **settings)
    ends_the_chat = "\n" if algo == "reward" and not settings else ""
    assert whole(chosen) == ids(policy, text + ends_the_chat)


@pytest.mark.parametrize(
    ("name", "file", "limit", "kept"),
    [
        ("adds_think_block", "reasoning_pairs", 16, "<think>Doubling means "),
        ("base_with_template", "long_pairs", 8, "When you"),
    ],
)
def test_a_cut_answer_is_the_start_of_the_whole_one_and_stays_open(name, file, limit, kept, models):
    policy = nanorl.load(models / name)
    chosen, *_ = given_episodes(policy, TOKENS / f"{file}.jsonl", "dpo", max_new_tokens=limit)
    assert whole(chosen) == ids(policy, ASKED + kept)
    assert nanorl.Config(algo="dpo", data="a.jsonl", max_new_tokens=limit).max_answer_tokens == limit


def test_each_side_trains_its_own_turns(models):
    policy = nanorl.load(models / "chat")
    *_, chosen, rejected = given_episodes(policy, TOKENS / "diverging_pairs.jsonl", "dpo")
    assert acted(chosen) == ids(policy, "Which number?<|im_end|>12<|im_end|>")
    assert acted(rejected) == ids(policy, "2<|im_end|>")
    assert ids(policy, "<|im_start|>user\nSix.<|im_end|>\n<|im_start|>assistant\n12<|im_end|>") == whole(chosen)[-26:]

    base = nanorl.load(models / "base_with_template")  # its turns end with two tokens, which must stand only once
    *_, chosen, _ = given_episodes(base, TOKENS / "diverging_pairs.jsonl", "dpo")
    assert whole(chosen).count(base.tokenizer.special_ids["<|im_end|>"]) == 4

    call = {"name": "f", "arguments": {"x": 1}}
    turns = [said("assistant", "", tool_calls=[call]), said("tool", "4"), said("assistant", "So 4.")]
    rows = [{"prompt": "Q", "chosen": turns, "rejected": [said("assistant", "5", weight=0)]}]
    chosen, rejected = given_episodes(policy, rows, "dpo")
    assert acted(chosen) == ids(policy, f"<tool_call>{json.dumps(call)}</tool_call><|im_end|>So 4.<|im_end|>")
    assert acted(rejected) == ids(policy, "5<|im_end|>")
    unanswered, _ = given_episodes(policy, [rows[0] | {"chosen": turns[:2]}], "dpo")
    assert acted(unanswered) == ids(policy, f"<tool_call>{json.dumps(call)}</tool_call><|im_end|>")


def test_rewards_see_special_tokens(models, tmp_path):
    out = train(models / "special_think", tmp_path, data=TOKENS / "sevens.jsonl", reward="answer", steps=1, lr=0)
    assert {(line["completion"], line["reward"]) for line in samples(out)} == {("<think>3</think>7", 1)}


def test_no_token_vanishes_from_between_two_digits(models):
    chat = nanorl.load(models / "chat").tokenizer
    eight, five = chat.encode("85")
    assert chat.text([eight, 257, 257, 257, five, 258]) == "8<|im_start|><|im_start|><|im_start|>5"
    assert chat.text([eight, 263, five, 258]) == "8\ufffd5"  # a padded output matrix can give such an id


@pytest.mark.parametrize("name", ["own_token", "own_token_chat"])
def test_a_token_of_ones_own_is_real_and_those_that_frame_a_turn_stay_text(name, models):
    policy = nanorl.load(models / name)
    chat, stop = policy.tokenizer, policy.tokenizer.stop_ids[0]
    first, *_ = given_episodes(policy, TOKENS / "own_token.jsonl")
    assert first.completion == [chat.special_ids["<verdict>"], *chat.encode("yes"), stop]
    framing = chat.decode([stop], special=True)
    (episode,) = given_episodes(policy, [{"prompt": "Q", "completion": f"<verdict>{framing}"}])
    assert episode.completion == [chat.special_ids["<verdict>"], *chat.encode(framing), stop]


def test_without_a_template_the_eos_in_a_prompt_is_real_only_if_raw(models):
    policy, rows = nanorl.load(models / "plain"), [{"prompt": "a<|end|>b"}]
    assert [prompt_ids(policy, rows, raw=raw)[0].count(256) for raw in (False, True)] == [0, 1]


@pytest.mark.parametrize("name", ["sentencepiece", "adds_eos"])
def test_a_prompt_and_its_completion_have_the_tokens_of_the_joined_text(name, models):
    policy = nanorl.load(models / name)
    first, *_ = given_episodes(policy, TOKENS / "doubles.jsonl")
    assert whole(first) == [1, *ids(policy, "Twice 2 is about 4"), 2]
    assert first.prompt == prompt_ids(policy, TOKENS / "doubles.jsonl")[0] == [1, *ids(policy, "Twice 2 is")]
    assert policy.tokenizer.text(first.completion) == " about 4"
    (across,) = given_episodes(policy, [{"prompt": "It is ", "completion": "ab"}])  # "▁a" would reach into the prompt
    assert list(map(policy.tokenizer.backend.id_to_token, whole(across)[-4:])) == ["▁", "a", "b", "</s>"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (SMOLLM, {"add_prefix_space": True}),
        (SMOLLM, {"split_special_tokens": True}),
        ("not_legacy", {}),
        ("not_legacy", {"legacy": True}),
        ("not_legacy", {"add_prefix_space": False}),
    ],
)
def test_the_tokenizers_config_counts_as_in_transformers(name, settings, models, tmp_path):
    for file in (Pretrained(name).folder if name == SMOLLM else models / name).glob("*"):
        if file.suffix in (".json", ".jinja"):
            shutil.copyfile(file, tmp_path / file.name)
    edit(tmp_path / "tokenizer_config.json", **settings)
    messages = [said("user", "Twice 21 is"), said("assistant", " about 42"), said("user", "Sure?")]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert Chat.read(tmp_path).encode_prompt(messages) == expected


def test_lora_refuses_a_token_that_it_cannot_learn(models, tmp_path):
    settings = {"algo": "sft", "data": TOKENS / "doubles.jsonl", "lora_rank": 2, "steps": 0}
    with pytest.raises(UserError, match=r"doubles.jsonl line \d teaches the token <\|im_end\|>.*--raw"):
        train(models / "base_with_template", tmp_path / "a", **settings)
    train(models / "base_with_template", tmp_path / "b", **settings, raw=True)


def test_a_teacher_may_have_more_tokens_but_not_fewer(models, tmp_path):
    student, teacher = models / "student", models / "teacher_with_two_more_tokens"
    settings = {"algo": "distill", "data": TOKENS / "sevens.jsonl", "reward": (), "steps": 1}
    assert metrics(train(student, tmp_path / "a", teacher=teacher, **settings))[-1]["step"] == 1
    with pytest.raises(UserError, match="its vocabulary differs"):
        train(teacher, tmp_path / "b", teacher=student, **settings)


@pytest.mark.parametrize("as_text", [False, True])
def test_each_row_has_its_own_system_message_tools_and_history(as_text, models):
    policy = nanorl.load(models / "chat")
    row = json.loads((DATA / "system_tools_history.jsonl").read_text().splitlines()[0])
    if as_text:  # as in a table
        row |= {name: json.dumps(row[name]) for name in ("tools", "history")}
    rows = [row, {"instruction": "Double 2.", "output": "4"}]
    prompt = (
        "<|im_start|>system\nAnswer in French.\n\nTo use one of these tools, write "
        '<tool_call>{"name": ..., "arguments": {...}}</tool_call>.\n{"name": "lookup"}<|im_end|>\n'
        "<|im_start|>user\nI am Bob.<|im_end|>\n<|im_start|>assistant\nBonjour Bob.<|im_end|>\n"
        "<|im_start|>user\nWhat is my name? (0)<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt_ids(policy, rows) == [ids(policy, prompt), ids(policy, ASKED)]
    first, second = given_episodes(policy, rows)
    assert (whole(first), second.prompt) == (ids(policy, prompt + "Tu es Bob.<|im_end|>"), ids(policy, ASKED))
    assert acted(first) == ids(policy, "Bonjour Bob.<|im_end|>Tu es Bob.<|im_end|>")
    chosen, _ = given_episodes(policy, [row | {"chosen": "Tu es Bob.", "rejected": "Non."}], "dpo")
    assert (whole(chosen), acted(chosen)) == (whole(first), ids(policy, "Tu es Bob.<|im_end|>"))


@pytest.mark.parametrize("cells", [{"system": 3}, {"tools": "a hammer"}, {"tools": ["saw"]}, {"history": "1066"}])
def test_a_column_that_is_something_else_stops_the_run_until_a_flag_leaves_it_out(cells, models):
    policy, rows, (name,) = nanorl.load(models / "chat"), [{"prompt": "Double 2."} | cells], cells
    with pytest.raises(UserError, match=f"row 1: .*--{name}-column none"):
        prompt_ids(policy, rows)
    assert prompt_ids(policy, rows, **{f"{name}_column": "none"}) == [ids(policy, ASKED)]


def test_a_system_message_that_the_prompt_holds_already_stands_once(models):
    policy, messages = nanorl.load(models / "chat"), [said("system", "Be brief."), said("user", "Q")]
    (expected,) = prompt_ids(policy, [{"prompt": messages}])
    assert prompt_ids(policy, [{"prompt": messages, "system": "Be brief."}]) == [expected]
    rows = [{"prompt": "Q", "system": "Be brief."}]
    assert prompt_ids(policy, rows) == [expected]
    assert policy.tokenizer.decode(prompt_ids(policy, rows, prompt_template="{system} {prompt}")[0]).count("brief") == 1


def test_every_turn_of_a_chat_is_trained_and_those_of_a_prompt_only_on_request(models):
    policy = nanorl.load(models / "chat")
    both, last = ids(policy, "First.<|im_end|>Second.<|im_end|>"), ids(policy, "Second.<|im_end|>")
    assert acted(given_episodes(policy, DATA / "two_turns.jsonl")[0]) == both
    assert acted(given_episodes(policy, DATA / "two_turns.jsonl", all_turns=False)[0]) == last
    rows = [{"prompt": [said("user", "Hi"), said("assistant", "First."), said("user", "More")], "output": "Second."}]
    assert [acted(given_episodes(policy, rows, all_turns=flag)[0]) for flag in (None, True)] == [last, both]


@pytest.mark.parametrize("algo", ["sft", "dpo", "reward"])
def test_long_prompts_and_answers_are_kept_whole(algo, models):
    policy, rows = nanorl.load(models / "plain"), [{"prompt": "p" * 600, "chosen": "a" * 300, "rejected": "b"}]
    assert whole(given_episodes(policy, rows, algo)[0]) == ids(policy, "p" * 600 + "a" * 300 + "<|end|>")
    assert prompt_ids(policy, rows) == [ids(policy, "p" * 600)]


def test_a_run_keeps_them_too_and_sfts_limit_on_new_tokens_is_for_sampling(models, tmp_path, capsys):
    rows = [{"prompt": f"{number}" * 600, "completion": "a" * 300} for number in range(3)]
    train(models / "plain", tmp_path, algo="sft", data=rows, steps=0, max_new_tokens=2)
    assert "2 training rows, 1 held out" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_only_a_few_rows_beyond_the_context_are_skipped_without_a_flag(algo, models, capsys):
    policy = nanorl.load(models / "short")
    short, long = ({"prompt": "p" * 200, "chosen": "a" * size, "rejected": "b"} for size in (199, 200))
    per_row = len(given_episodes(policy, [short], algo))
    assert len(given_episodes(policy, [short, long], algo)) == per_row
    assert "skipped 1 of 2 rows, with more tokens than the model reads" in capsys.readouterr().err
    with pytest.raises(UserError, match="4 of 5 rows .* first data row 2.*--max-prompt-tokens"):
        given_episodes(policy, [short] + 4 * [long], algo)
    assert len(given_episodes(policy, [short] + 4 * [long], algo, max_prompt_tokens=400)) == per_row


def score_of(folder, tokens):
    net = Pretrained(folder).load()
    return nanorl.sequence_scores(net, nanorl.Rollouts.of([nanorl.Episode(tokens)], torch.device("cpu"))).item()


def test_a_reward_model_scores_the_tokens_of_its_training_and_a_stored_one_keeps_its_own(models, tmp_path):
    data, policy = TOKENS / "reasoning_pairs.jsonl", nanorl.load(models / "strips_reasoning")
    out = train(models / "strips_reasoning", tmp_path, algo="reward", data=data, reward=(), max_new_tokens=99, steps=1)
    row, chosen = json.loads(data.read_text().splitlines()[0]), given_episodes(policy, data, "reward")[0]
    shift = json.loads((out / "model" / "config.json").read_text())["score_shift"]
    for folder, shifted in [(out, 0), (out / "checkpoints" / "step-1", shift)]:
        (score,) = reward_model_scores(folder, [row["prompt"]], [row["chosen"]])
        assert score - shifted == pytest.approx(score_of(out, whole(chosen)), abs=1e-5)

    config = json.loads((out / "model" / "config.json").read_text())
    del config["sft_tokens"]  # as the releases before 0.2.0 saved it
    (out / "model" / "config.json").write_text(json.dumps(config))
    (stored,) = reward_model_scores(out, [row["prompt"]], [row["chosen"]])
    assert stored == pytest.approx(score_of(out, ids(policy, ASKED + "4<|im_end|>\n")), abs=1e-5)
    assert stored != pytest.approx(score - shift, abs=1e-3)


def test_a_reward_model_reads_each_rows_system_message_when_it_scores(models, tmp_path):
    rows = [{"system": f"Be {number}.", "prompt": "Q", "chosen": "a", "rejected": "b"} for number in range(4)]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    judge = train(models / "plain", tmp_path / "judge", algo="reward", data=data, reward=(), steps=0)
    policy = nanorl.load(variant(models / "plain", tmp_path / "says_a", says=["a", "<|end|>"]))
    hp = nanorl.Hyperparameters(prompts_per_step=1, group_size=2, max_new_tokens=4)
    batch = nanorl.make_source(policy, rows[:1], str(judge), hp, algo="grpo").collect(policy.model)
    assert batch.score.tolist() == pytest.approx(2 * [score_of(judge, ids(policy, "Be 0.\n\nQa<|end|>"))], abs=1e-5)


class AsksAgain:
    def reset(self, seed):
        self.turns = 0
        return "Q", {}

    def step(self, action):
        self.turns += 1
        return "Sure?", 0, self.turns == 2, False, {}


def test_a_reward_model_reads_a_game_as_the_turns_that_it_was_trained_on(models, tmp_path):
    turns = [said("assistant", "a"), said("user", "Sure?"), said("assistant", "a")]
    rows = [{"prompt": prompt, "chosen": turns, "rejected": "b"} for prompt in "QR"]
    judge = train(models / "chat", tmp_path / "judge", algo="reward", data=rows, reward=(), steps=0)
    chosen, *_ = given_episodes(nanorl.load(models / "chat"), rows, "reward")
    policy = nanorl.load(variant(models / "plain", tmp_path / "says_a", says=["a", "<|end|>"]))
    hp = nanorl.Hyperparameters(prompts_per_step=1, group_size=2, max_new_tokens=20)
    batch = nanorl.make_source(policy, None, str(judge), hp, algo="grpo", env=AsksAgain).collect(policy.model)
    assert batch.score.tolist() == pytest.approx(2 * [score_of(judge, whole(chosen))], abs=1e-5)
