"""The lessons' concept diagrams. `python -m lessons refresh` draws them, each into its lesson's folder."""

from pathlib import Path

from lessons.diagrams import curves, reasoning, schematics
from lessons.diagrams.canvas import Canvas

COURSE = Path(__file__).resolve().parents[1]


def every_diagram() -> dict[Path, Canvas]:
    return {
        COURSE / "00_introduction/stages.svg": schematics.training_stages(),
        COURSE / "00_introduction/loop.svg": schematics.loop(),
        COURSE / "01_policy/shift.svg": schematics.shift_by_one(),
        COURSE / "02_sampling/kv_cache.svg": schematics.kv_cache(),
        COURSE / "03_reinforce/mdp.svg": schematics.decision_process(),
        COURSE / "04_baselines/baseline.svg": curves.baseline(),
        COURSE / "05_critics/td_errors.svg": curves.td_errors(),
        COURSE / "05_critics/gae_weights.svg": curves.gae_weights(),
        COURSE / "06_ppo/clip.svg": curves.clipped_objective(),
        COURSE / "06_ppo/batches.svg": schematics.batch_sizes(),
        COURSE / "07_kl/estimators.svg": curves.kl_estimators(),
        COURSE / "07_kl/directions.svg": curves.kl_directions(),
        COURSE / "08_reward_models/pair.svg": curves.bradley_terry(),
        COURSE / "09_rlhf/pipeline.svg": schematics.rlhf_pipeline(),
        COURSE / "10_grpo/models.svg": schematics.models_held(),
        COURSE / "10_grpo/group.svg": curves.real_group(),
        COURSE / "11_dapo/changes.svg": curves.dapo_changes(),
        COURSE / "12_tools/turns.svg": schematics.turns(),
        COURSE / "12_tools/search.svg": schematics.search_tree(),
        COURSE / "13_kernel/chunks.svg": schematics.chunks(),
        COURSE / "14_fsdp/shards.svg": schematics.shards(),
        COURSE / "15_evaluation/pass_at_k.svg": curves.pass_at_k_curves(),
        COURSE / "16_dpo/two_routes.svg": schematics.two_routes(),
        COURSE / "17_lora_distillation/lora.svg": schematics.lora(),
        COURSE / "17_lora_distillation/signal.svg": schematics.teacher_signal(),
        COURSE / "18_off_policy/asynchronous.svg": schematics.asynchronous(),
        COURSE / "19_papers/r1_pipeline.svg": schematics.r1_pipeline(),
        COURSE / "20_reasoning/passes.svg": reasoning.passes(),
    }


def draw_all() -> None:
    for path, canvas in every_diagram().items():
        path.write_text(canvas.svg(), encoding="utf-8", newline="\n")
