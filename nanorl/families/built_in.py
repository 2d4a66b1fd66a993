"""Every family, by the `model_type` in its config.json."""

from nanorl.families import gemma3, gpt2, gpt_neox, granite, lfm2, llama, qwen3_5, qwen3_moe, smollm3
from nanorl.families.family import Family

FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3MoE,
    "qwen3_5_text": qwen3_5.Qwen3_5,
    "mistral": llama.Mistral,
    "gemma3_text": gemma3.Gemma3,
    "granite": granite.Granite,
    "granitemoehybrid": granite.Granite4,
    "smollm3": smollm3.SmolLM3,
    "lfm2": lfm2.LFM2,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPTNeoX,
}
# These models have a vision tower beside their text model. We read only the text model.
TEXT_PARTS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
