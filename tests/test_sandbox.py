"""The Python tool. What it tries to reach is only ever a file or a loopback server that the test has made."""

import socket
import sys
import time
import uuid
from pathlib import Path

import pytest

from nanorl import UserError
from nanorl.tools import sandbox
from nanorl.tools.functions import Call, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits and bubblewrap are Linux's")


def jailed(seconds=20):
    try:
        return sandbox.python_tool(seconds, allow_unsandboxed=False)
    except UserError as error:
        pytest.skip(str(error))


def bare(seconds=20):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sandbox.shutil, "which", lambda name: None)
        return sandbox.python_tool(seconds, allow_unsandboxed=True)


def told(tool, code):
    return run({"python": tool}, Call("python", {"code": code}), 1).result


def running(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] if mark.encode() in path.read_bytes() else []
        except OSError:  # it has just ended
            continue
    return found


both = pytest.mark.parametrize("make", [jailed, bare])


@both
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import fractions; print(fractions.Fraction(1, 2) * 8, 'é')", "4 é"),
        ("x = 1", "(it printed nothing)"),
        ("print(", "Error: SyntaxError"),
        ("input()", "Error: EOFError"),
        ("x = bytearray(2 * 2**30)", "Error: MemoryError"),
        ("while True: print('a' * 999)", "Error: it printed more than"),
        ("open('big', 'wb').write(bytes(2**21))", "File too large"),
        ("import os; print(os.listdir(), 'MY_SECRET' in os.environ, 'HOME' in os.environ)", "['code.py'] False False"),
    ],
)
def test_each_outcome_is_a_bounded_text(make, code, said, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "x")
    result = told(make(), code)
    assert said in result and len(result) < 200


@both
@pytest.mark.parametrize(
    "ending", ["", "while True:\n  try:\n    while True: pass\n  except BaseException: pass"], ids=["exit", "loop"]
)
def test_no_process_is_left_after_a_sleeping_child_or_a_loop_that_catches_everything(make, ending):
    mark = uuid.uuid4().hex
    child = f"[sys.executable, '-c', 'import time; time.sleep(60)', '{mark}']"
    code = f"import subprocess, sys\nsubprocess.Popen({child}, start_new_session={make is jailed})\n"
    code += f"print('started')\n{ending}"
    assert told(make(2 if ending else 20), code) == ("Error: it ran for more than 2 seconds" if ending else "started")
    for _ in range(100):  # a kill takes a moment to land
        if not running(mark):
            break
        time.sleep(0.05)
    assert not running(mark)


@both
def test_only_bubblewrap_hides_our_files_and_our_server(make, tmp_path):
    (tmp_path / "mine.txt").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"print(open({str(tmp_path / 'mine.txt')!r}).read())",
            f"open({str(tmp_path / 'new.txt')!r}, 'w')",
            f"import socket; socket.create_connection(('127.0.0.1', {server.getsockname()[1]}), 5)",
        ]
        assert [told(make(), code).startswith("Error") for code in attempts] == [make is jailed] * 3
    assert (tmp_path / "new.txt").exists() == (make is bare)


@pytest.mark.parametrize(("bwrap", "said"), [(None, "is not installed"), ("/bin/false", "does not work here")])
def test_without_a_working_bubblewrap_it_needs_the_flag(bwrap, said, monkeypatch, capsys):
    monkeypatch.setattr(sandbox.shutil, "which", lambda name: bwrap)
    with pytest.raises(UserError, match=f"{said}.*--unsandboxed-python"):
        sandbox.python_tool(1, allow_unsandboxed=False)
    sandbox.python_tool(1, allow_unsandboxed=True)
    assert "can read and change your files" in capsys.readouterr().err
