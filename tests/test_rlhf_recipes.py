"""The sentiment and tldr-ppo recipes: their data, their downloads and their stages."""

import csv
import io
import json
import math
import re
import tarfile

import pytest

from nanorl import Config, UserError
from nanorl.data.reader import read_problems
from nanorl.run.cli import main
from tests.internals import load_split, overlap, sentiment, tldr
from tests.support import flags, metrics, random_model, train_without_curves

POSTS = [{"subreddit": "cats", "title": f"t{i}", "post": 'a, "b"\nc', "summary": f"s{i}"} for i in range(60)]
COMPARISONS = [{"info": post, "summaries": [{"text": " no"}, {"text": " yes"}], "choice": 1} for post in POSTS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def reviews(encoding="cp1252"):
    """As the publisher has them: in a folder of the archive, in 8 bits, and with \\x85 inside a sentence."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for ending, verdict in {"pos": "good", "neg": "bad"}.items():
            content = "".join(f"film {i} is a café… so {verdict} . \r\n" for i in range(60)).encode(encoding)
            member = tarfile.TarInfo(f"rt-polaritydata/rt-polarity.{ending}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.fixture
def published(publisher, monkeypatch):
    monkeypatch.setattr(sentiment, "URL", f"{publisher.url}/reviews.tar.gz")
    monkeypatch.setattr(tldr, "URL", publisher.url)
    publisher.files |= {"reviews.tar.gz": reviews(), tldr.POSTS[0]: lines(POSTS)}
    count = len(tldr.COMPARISONS)
    publisher.files |= {name: lines(COMPARISONS[i::count]) for i, name in enumerate(tldr.COMPARISONS)}
    return publisher


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_reviews_are_downloaded_once_and_paired_positive_over_negative(encoding, published):
    published.files["reviews.tar.gz"] = reviews(encoding)
    prompts, pairs = (load_split("sentiment", pairs=wanted) for wanted in (False, True))
    assert len(published.requests) == 1
    assert {p.demonstration for p in prompts.train} == {" a café… so good .", " a café… so bad ."}
    assert len(pairs.train + pairs.held_out) == 60
    assert all(p.demonstration.endswith("good .") and p.rejected.endswith("bad .") for p in pairs.train)
    seen = {p.prompt for p in prompts.train} | {
        t.partition(" a ")[0] for p in pairs.train for t in (p.demonstration, p.rejected)
    }
    assert prompts.held_out and not seen & {p.prompt for p in prompts.held_out}


def test_a_post_is_held_out_of_every_stage_or_of_none(published):
    posts, pairs = (load_split("tldr", pairs=wanted) for wanted in (False, True))
    assert posts.held_out and {p.prompt for p in posts.held_out} == {p.prompt for p in pairs.held_out}
    assert (posts.train[0].prompt, posts.train[0].demonstration) == (
        'SUBREDDIT: r/cats\n\nTITLE: t1\n\nPOST: a, "b"\nc\n\nTL;DR:',
        " s1",
    )
    assert len(pairs.train + pairs.held_out) == 60 and pairs.train[0].demonstration == " yes"


def test_a_summary_reaches_the_model_after_exactly_one_space(model, tmp_path, capsys):
    untidy = [row | {"summaries": [{"text": "  no"}, {"text": "yes "}]} for row in COMPARISONS]
    (tmp_path / "a.jsonl").write_bytes(lines(untidy))
    assert main(["train", "--dry-run", *flags(model=model, algo="reward", task="tldr", data=tmp_path / "a.jsonl")]) == 0
    shown = re.findall(r"TL;DR:(.*)<\|end\|>", capsys.readouterr().out)
    assert [text.replace("«", "") for text in shown] == [" yes", " no"]


@pytest.mark.parametrize("task", ["sentiment", "tldr"])
def test_a_failed_download_says_how_to_pass_the_files(task, published):
    published.files.clear()
    with pytest.raises(UserError, match="404.*--data"):
        load_split(task)


def test_the_wrong_files_are_refused(tmp_path):
    (tmp_path / "cut.tar.gz").write_bytes(reviews()[:200])
    (tmp_path / "one.jsonl").write_bytes(lines(POSTS[:1]))
    for task, data, said in [
        ("sentiment", tmp_path, "holds no rt-polarity.pos"),
        ("sentiment", tmp_path / "cut.tar.gz", "cannot read .* as an archive"),
        ("tldr", tmp_path, "holds no train.jsonl or posts.csv"),
        ("tldr", tmp_path / "one.jsonl", "too few rows"),
    ]:
        with pytest.raises(UserError, match=said):
            load_split(task, data)


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_a_csv_keeps_its_text_and_names_rows_by_their_line(encoding, delimiter, tmp_path):
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        rows = [["", "query", "answer"], [0, 'é, "b"\nc', "007"], [], [1, "d", "NA"], [2, "e", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [(p.prompt, p.answer, p.origin[-1]) for p in read_problems(tmp_path / "a.csv")] == [
        ('é, "b"\nc', "007", "2"),
        ("d", "NA", "5"),
        ("e", None, "6"),
    ]


@pytest.mark.parametrize(("row", "said"), [("a,b,c", "line 3 has more cells"), ('"cut,b', "line 3 is not valid CSV")])
def test_a_broken_csv_row_is_named(row, said, tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,answer\na,b\n{row}\n")
    with pytest.raises(UserError, match=said):
        read_problems(tmp_path / "a.csv")


def test_a_stage_overrides_the_recipe_and_a_flag_overrides_both(tmp_path):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('algo = "sft"\nsteps = 1\nlr = 1\n[stages.sft]\nsteps = 2\n[stages.rl]\nsteps = 3\nkl-coef = 1')
    assert [Config(recipe=recipe, **given).steps for given in ({}, {"algo": "dapo"}, {"steps": 4})] == [2, 3, 4]
    assert (Config(recipe=recipe).kl_coef, Config(recipe=recipe, algo="ppo").lr) == (0, 1)
    recipe.write_text("[stages.ppo]\nsteps = 3")
    with pytest.raises(UserError, match=r"\[stages.rl\]"):
        Config(recipe=recipe)


def test_tldr_ppo_has_the_published_settings():
    c = Config(recipe="tldr-ppo", reward="answer", kl_target=6)
    assert (c.model, c.max_new_tokens, c.temperature) == ("EleutherAI/pythia-160m", 53, 0.7)
    assert (c.prompts_per_step * c.group_size, c.epochs, c.mini_batches, c.lr, c.adam_eps) == (512, 4, 1, 1e-5, 1e-5)
    assert (c.clip_low, c.clip_high, c.value_clip, c.value_coef, c.gamma, c.gae_lambda) == (0.2, 0.2, 0.2, 0.1, 1, 0.95)
    assert (c.kl_coef, c.kl_horizon, c.whiten_rewards) == (0.05, 10_000, True)


def test_another_algorithm_takes_what_it_can_use_of_a_recipe():
    config = Config(recipe="tldr-ppo", algo="grpo", group_size=4, reward="answer")
    assert (config.kl_coef, config.epochs, config.whiten_rewards) == (0.05, 4, False)


def test_a_recipes_clip_range_goes_only_to_an_algorithm_that_clips_the_same_thing():
    configs = [
        Config(recipe="tldr-ppo", algo=algo, group_size=4, reward="answer") for algo in ("dapo", "gspo", "cispo")
    ]
    assert [config.clip_high for config in configs] == [0.2, 4e-4, 4]


def test_eval_data_is_read_as_the_tasks_own_and_its_overlap_is_counted(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines(POSTS))
    task = load_split("tldr", tmp_path / "a.jsonl", tmp_path / "a.jsonl")
    assert all(p.raw for p in task.held_out) and overlap(task.train, task.held_out) == len(task.train) < 60


def test_the_last_stage_alone_says_what_comes_first(capsys):
    for words in (["train", *flags(recipe="sentiment")], ["sample", *flags(model="any", task="sentiment")]):
        assert main(words) == 2
        assert "Train a reward model with --algo reward" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["sentiment", "tldr-ppo"])
def test_the_three_stages_run_on_a_small_model_and_ppo_starts_at_ratio_one(recipe, published, tmp_path):
    small = random_model(tmp_path / "model", model_type="gpt_neox", num_key_value_heads=None, num_attention_heads=2)
    shrunk = {"recipe": recipe, "steps": 2, "prompts_per_step": 4, "device": "cpu", "quiet": True, "lr": 1e-3}
    sft = train_without_curves(algo="sft", model=small, out=tmp_path / "sft", **shrunk)
    judge = train_without_curves(algo="reward", model=sft, out=tmp_path / "reward", **shrunk)
    out = train_without_curves(model=sft, reward=judge, critic=judge, out=tmp_path / "ppo", **shrunk)
    first = metrics(out)[1]
    assert 0 < first["grad_norm"] < math.inf and first["kl"] == 0
    if recipe == "tldr-ppo":
        assert [first[f"epoch_1/{name}"] for name in ("drift/k2", "clip/low", "clip/high")] == [0, 0, 0]
        assert first["epoch_4/drift/k2"] > first["epoch_2/drift/k2"] > 0


def test_the_real_sets_are_read_whole_and_no_held_out_post_is_trained_on(public_data):
    folder = public_data / "tldr"
    posts, pairs = (load_split("tldr", folder, pairs=wanted) for wanted in (False, True))
    assert (len(posts.train + posts.held_out), len(pairs.train + pairs.held_out)) == (1945, 1771)

    def openings(problems):  # of the post itself, which the split does not look at
        return {"".join(p.prompt.partition("POST:")[2].split())[:200] for p in problems}

    assert len(openings(posts.train) & openings(pairs.train)) > 250
    assert not openings(posts.train + pairs.train) & openings(posts.held_out + pairs.held_out)
    sentences = load_split("sentiment", public_data / "reviews", pairs=True)
    assert 5250 < len(sentences.train + sentences.held_out) <= 5331
