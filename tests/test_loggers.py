"""--logger, against the real libraries. wandb runs offline."""

import json
import struct
import sys

import pytest

from nanorl import UserError
from nanorl.storage import checkpoints
from tests.support import metrics, resume, train


def test_tensorboard_gets_every_figure_and_no_step_twice_after_a_resume(model, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(model, tmp_path, logger="tensorboard", save_every=2)
    (dict(checkpoints.saved(tmp_path / "checkpoints"))[3] / "manifest.json").unlink()  # as if killed while saving
    rows = metrics(resume(tmp_path, steps=4))
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) >= rows[-1].keys() - {"step"}
    assert [point.step for point in board.Scalars("reward")] == [1, 2, 3, 4]
    assert [point.value for point in board.Scalars("reward")] == pytest.approx([row["reward"] for row in rows[1:]])


def wandb_history(path):
    """The file is a LevelDB log of protobuf records: 7 bytes of header, then 7 before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        place += left if (left := -place % 32768) < 7 else 0
        size, kind = struct.unpack_from("<HB", content, place + 4)
        pieces, place = pieces + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            items, pieces = Record.FromString(pieces).history.item, b""
            if items:
                yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_every_step_under_one_identity(model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    rows = metrics(resume(train(model, tmp_path / "run", logger="wandb", steps=2), steps=3))
    wandb.teardown()
    files = sorted((tmp_path / "run" / "wandb").glob("offline-*/*.wandb"))
    logged = [row for file in files for row in wandb_history(file)]
    assert len({file.name for file in files}) == 1
    assert [(row["step"], row.get("reward")) for row in logged] == [(row["step"], row.get("reward")) for row in rows]


def test_a_missing_package_is_refused_first_and_a_failing_logger_loses_nothing(model, tmp_path, monkeypatch, capsys):
    with pytest.raises(UserError, match="must be tensorboard or wandb"):
        train(model, tmp_path, logger="board")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="pip install wandb"):
        patch.setitem(sys.modules, "wandb", None)
        train(model, tmp_path, logger="wandb")
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").touch()  # in the way of its folder
    assert len(metrics(train(model, tmp_path, logger="tensorboard"))) == 4
    assert capsys.readouterr().err.count("--logger tensorboard failed") == 1
