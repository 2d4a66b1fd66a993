"""The dtype that each generation of card gets."""

from types import SimpleNamespace

import pytest
import torch

from nanorl import UserError
from nanorl.pretrained import Pretrained
from nanorl.run import hardware
from tests.simulated_gpu import simulated_card
from tests.support import PYTHIA, SMOLLM

pytestmark = pytest.mark.simulated_gpu
CUDA = torch.device("cuda", 0)


def test_auto_takes_float16_on_a_card_without_bf16_if_the_model_tolerates_it(monkeypatch, capsys):
    with simulated_card("H100"):
        assert hardware.choose_dtype("auto", Pretrained(SMOLLM), CUDA) == torch.bfloat16
    with simulated_card("T4"):
        assert hardware.choose_dtype("auto", Pretrained(SMOLLM), CUDA) == torch.float16
        monkeypatch.setattr(hardware, "_TOLERANCE", 0.05)  # in float16, this Pythia moves by about 0.09
        assert hardware.choose_dtype("auto", Pretrained(PYTHIA), CUDA) == torch.float32
    assert "float16 moves this model's log-probs" in capsys.readouterr().err


@simulated_card("T4", memory=0.4e9)
def test_a_model_too_large_to_compare_is_still_checked_for_overflow(monkeypatch):
    assert hardware.choose_dtype("auto", Pretrained(SMOLLM), CUDA) == torch.float16
    assert hardware.choose_dtype("auto", Pretrained(SMOLLM), CUDA, may_be_float16=False) == torch.float32
    monkeypatch.setattr(hardware, "_probe", lambda *_: torch.tensor([-1.0, torch.nan]))
    with pytest.raises(UserError, match="overflows in float16"):
        hardware.choose_dtype("auto", Pretrained(SMOLLM), CUDA)


@pytest.mark.parametrize(
    ("name", "dtype", "error", "expected"),
    [
        ("H100", torch.float32, 0.01, True),
        ("H100", torch.float32, 0.5, False),
        ("T4", torch.float32, 0.01, False),
        ("H100", torch.bfloat16, 0.01, False),
    ],
)
def test_tf32_is_on_only_for_the_run_and_only_if_the_probe_passes(name, dtype, error, expected, monkeypatch):
    """The simulated card does not round to TF32, so the probe's error is given."""

    def is_on():
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    monkeypatch.setattr(hardware, "_probe", lambda *_: torch.tensor([error * is_on()]))
    wide_model = SimpleNamespace(arch=SimpleNamespace(width=1024))
    with simulated_card(name), hardware.tf32_if_tolerated(wide_model, CUDA, dtype):
        assert is_on() == expected
    assert not is_on()
