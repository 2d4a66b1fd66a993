"""What each side of features.py does in its own process. Every function takes turns until the process is ended."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peer
import torch
from floor import distinct_prefixes
from peer import Rows, Tuning
from turns import DTYPE, MODEL, Turn, timed_steps
from workloads import Inputs, Workload, write_rows

import nanorl

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
EVALUATION_TOKENS = 64


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    rounds: int  # timed turns
    turn: Turn
    tuning: Tuning

    def config(self, workload: Workload) -> nanorl.Config:
        """With a step to warm up, and one that never begins, so that no export runs during the other side's turn."""
        return nanorl.Config(**workload.run_settings(self.rounds + 2), quiet=True)


def train_in_python(workload: Workload, job: Job) -> None:
    def end(run: nanorl.Run) -> None:
        episodes = run.source.episodes
        job.turn.end(sum(episode.action_count for episode in episodes), lambda: for_the_floor(episodes))

    timed_steps(job.config(workload), job.turn.begin, end)


def for_the_floor(episodes: list[nanorl.Episode]) -> dict[str, int]:
    prefilled, decoded = distinct_prefixes(episodes)
    return {"prefilled": prefilled, "decoded": decoded, "rows": len(episodes)}


def train_command(settings: dict[str, Any]) -> list[str]:
    return [sys.executable, str(TRAIN), *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())]


def train_by_command(workload: Workload, job: Job) -> None:
    """The whole run happens in the first turn. Each turn then reports one step from the run's own metrics."""
    settings = workload.run_settings(job.rounds + 1)
    job.turn.begin()
    subprocess.run(train_command(settings), check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    for step in nanorl.read_metrics(settings["out"])[1:]:
        figures = {"seconds": step["time/step"], "peak": step["speed/peak_memory_gb"] * 1e9}
        job.turn.end(step.get("tokens/sampled", 0), figures.copy)
        job.turn.begin()


def train_in_trl(workload: Workload, job: Job) -> None:
    reward, tools = workload.settings.get("reward"), workload.settings.get("tools", ())
    peer.train_in_turns(peer.make_trainer(job.config(workload), workload.rows, job.tuning, reward, tools), job.turn)


def problems(inputs: Inputs) -> Rows:
    return inputs.demonstrations()[: inputs.pick(2, 32, 64)]


def accuracy(texts: list[str], rows: Rows) -> float:
    golds = [row["completion"].rpartition("#### ")[2] for row in rows]
    return sum(map(nanorl.is_correct, texts, golds)) / len(rows)


def evaluate(job: Job) -> None:
    policy, rows = nanorl.load(MODEL, dtype="auto", device="cpu"), problems(job.inputs)
    for seed in itertools.count():
        job.turn.begin()
        texts = policy.generate([row["prompt"] for row in rows], max_new_tokens=EVALUATION_TOKENS, seed=seed)
        accuracy(texts, rows)
        job.turn.end(0)


def evaluate_in_transformers(job: Job) -> None:
    """TRL's own evaluation also computes the training loss, so the library under it is the faster peer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig

    model, rows = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE), problems(job.inputs)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model.generation_config.update(do_sample=True, top_k=0, max_new_tokens=EVALUATION_TOKENS, disable_compile=True)

    def complete(prompts: list[list[int]]) -> Any:
        longest = max(map(len, prompts))
        if job.tuning.sampler == "continuous":
            cache = ContinuousBatchingConfig(**peer.paged_cache(len(prompts), longest + EVALUATION_TOKENS))
            outputs = model.generate_batch(prompts, continuous_batching_config=cache)
            return [output.generated_tokens for output in outputs.values()]
        padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        return model.generate(**padded, **peer.sampler_settings(job.tuning.sampler, 0, 0))[:, longest:]

    while True:
        job.turn.begin()
        chats = [peer.as_messages(row)["prompt"] for row in rows]
        completions = complete(tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))
        accuracy(tokenizer.batch_decode(completions, skip_special_tokens=True), rows)
        job.turn.end(0)


def rows_to_load(inputs: Inputs) -> int:
    return inputs.pick(8, 5_000, 25_000)


def fresh_file(job: Job) -> Path:
    """Conversations that no cache has seen. The warm-up gets only a few."""
    rows = itertools.islice(itertools.cycle(job.inputs.demonstrations()), rows_to_load(job.inputs))
    numbered = [row | {"prompt": f"{number}. {row['prompt']}"} for number, row in enumerate(rows)]
    return write_rows([peer.as_messages(row) for row in numbered[: 8 if job.turn.warm_up else None]])


def load_data(job: Job) -> None:
    policy = nanorl.load(MODEL, dtype="auto", device="cpu")
    while True:
        job.turn.wait()
        path = fresh_file(job)
        job.turn.begin()
        nanorl.make_source(policy, path, algo="sft").collect(policy.model)
        job.turn.end(0)


def load_data_in_trl(job: Job) -> None:
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    workers = torch.get_num_threads() if job.inputs.size == "large" else None  # starting them takes seconds
    while True:
        job.turn.wait()
        path, model = fresh_file(job), AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE)
        args = SFTConfig(**peer.trl_settings() | {"model_init_kwargs": None}, dataset_num_proc=workers)
        job.turn.begin()
        data = load_dataset("json", data_files=str(path), split="train", cache_dir=tempfile.mkdtemp())
        next(iter(SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer).get_train_dataloader()))
        job.turn.end(0)


def time_until(text: str, command: list[str], turn: Turn, file: Path | None = None) -> None:
    """One turn: from the start of a process until `text` is in the `file`, or else in what the process prints."""
    log = Path(tempfile.mkdtemp(), "log")
    watched = file or log
    turn.begin()
    with log.open("w") as out, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=out) as process:
        while not (watched.exists() and text.encode() in watched.read_bytes()):
            if process.poll() is not None:
                sys.exit(log.read_text(errors="replace"))
            time.sleep(0.01)
        figures = {"seconds": time.perf_counter() - turn.began, "peak": peak_memory_of(process.pid)}
        process.kill()
    turn.end(0, figures.copy)


def peak_memory_of(pid: int) -> int:
    """Bytes. Only Linux tells it for another process."""
    status = Path(f"/proc/{pid}/status")
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0]) if status.exists() else 0


def time_import(statement: str, job: Job) -> None:
    while True:
        time_until("imported!", [sys.executable, "-uc", f"{statement}; print('imported' + '!'); input()"], job.turn)


def first_step(inputs: Inputs) -> Workload:
    """A step of two rows, so that nearly all the time is start-up."""
    return Workload(inputs.demonstrations(), algo="sft", prompts_per_step=2, max_new_tokens=1, lora_rank=8)


def start_up(job: Job) -> None:
    workload = first_step(job.inputs)
    while True:
        settings = workload.run_settings(steps=10)
        time_until('"time/step"', train_command(settings), job.turn, settings["out"] / "metrics.jsonl")


def start_up_in_trl(job: Job) -> None:
    """The script that `trl sft` runs, without the launcher that would import torch a second time."""
    workload = first_step(job.inputs)
    flags = f"--model_name_or_path {MODEL} --dtype {str(DTYPE).removeprefix('torch.')} --use_cpu"
    flags += f" --bf16 {torch.bfloat16 == DTYPE}"
    flags += " --use_peft --lora_r 8 --lora_target_modules all-linear --activation_checkpointing false"
    flags += " --per_device_train_batch_size 2 --max_steps 10 --logging_steps 1 --report_to none"
    while True:
        folder = write_rows([peer.as_messages(row) for row in workload.rows]).parent
        places = ["--dataset_name", str(folder), "--output_dir", tempfile.mkdtemp()]
        time_until("'loss'", [sys.executable, "-um", "trl.scripts.sft", *flags.split(), *places], job.turn)


def to_checkpoint() -> Workload:
    """Every weight in float32, with AdamW's two moments."""
    rows = [{"prompt": f"{number} + 1?", "completion": str(number + 1)} for number in range(10)]
    return Workload(rows, algo="sft", prompts_per_step=1, max_new_tokens=1, dtype="float32", keep_checkpoints=1)


def save_checkpoint(job: Job) -> None:
    def save(run: nanorl.Run) -> None:
        job.turn.begin()
        run.save()
        job.turn.end(0)

    timed_steps(job.config(to_checkpoint()), job.turn.wait, save)


def save_checkpoint_in_trl(job: Job) -> None:
    from transformers import TrainerCallback

    workload, callback = to_checkpoint(), TrainerCallback()
    callback.on_step_begin = lambda *_, **__: job.turn.wait()
    callback.on_step_end = lambda *_, **__: job.turn.begin()
    callback.on_save = lambda *_, **__: job.turn.end(0)
    saving = peer.trl_settings(torch.float32) | {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = peer.make_trainer(job.config(workload), workload.rows, job.tuning, None, (), **saving)
    trainer.add_callback(callback)
    trainer.train()


def save_in_turns(savers: list[Any], turn: Turn) -> None:
    while True:
        folder = tempfile.mkdtemp()
        turn.begin()
        for save in savers:
            save(folder)
        turn.end(0)
        turn.wait()
        shutil.rmtree(folder)


def save_model(job: Job) -> None:
    save_in_turns([nanorl.load(MODEL, device="cpu").save], job.turn)


def save_model_in_transformers(job: Job) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    save_in_turns([model.save_pretrained, AutoTokenizer.from_pretrained(MODEL).save_pretrained], job.turn)
