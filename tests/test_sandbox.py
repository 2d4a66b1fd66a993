"""The Python tool. What it tries to reach is only ever a file or a loopback server that the test has made."""

import socket
import subprocess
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
        ("import os; print(os.listdir(), {'MY_SECRET', 'HOME'} & set(os.environ))", "['program.py'] set()"),
    ],
)
def test_each_outcome_is_a_bounded_text(make, code, said, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "x")
    result = told(make(), code)
    assert said in result and len(result) < 200


POOL = """
import multiprocessing
def square(x): return x * x
if __name__ == "__main__":
    with multiprocessing.get_context("METHOD").Pool(2) as pool:
        print(pool.map(square, [1, 2, 3]))
"""
PROGRAMS = {
    "unittest": """
import io, unittest
class Sums(unittest.TestCase):
    def test_sum(self): print("tested")
unittest.main(testRunner=unittest.TextTestRunner(io.StringIO()))
""",
    "argparse": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--n", default=3)
print(parser.prog, parser.parse_args())
""",
    "pickle": """
from __future__ import annotations
import dataclasses, pickle
@dataclasses.dataclass
class Point:
    x: int
print(pickle.loads(pickle.dumps(Point(1))))
""",
    "doctest": 'def f():\n    """\n    >>> 1\n    1\n    """\nimport doctest\nprint(doctest.testmod())',
    "names": "import os, sys; print(os.path.basename(__file__), sys.argv, __name__, sorted(globals()))",
    "source": "import inspect\ndef f(): pass\nprint(inspect.getsource(f))",
    "own module": "open('helper.py', 'w').write('x = 5')\nimport helper\nprint(helper.x)",
    "exit": "import atexit, sys; atexit.register(print, 'bye'); sys.exit(0)",
    "threads": """
import concurrent.futures, threading
barrier = threading.Barrier(32)
with concurrent.futures.ThreadPoolExecutor(32) as pool:
    print(sum(pool.map(lambda _: barrier.wait(10), range(32))))
""",
    **{method: POOL.replace("METHOD", method) for method in ("fork", "spawn", "forkserver")},
}


@both
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_prints_what_it_prints_under_python(make, name, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAMS[name])
    plain = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert told(make(), PROGRAMS[name]) == plain.stdout.rstrip()


@both
def test_a_failure_gives_its_cause_first_and_then_the_output(make):
    tool = make()
    lines = told(tool, "print('before')\nraise KeyError(5)").splitlines()
    assert lines[:3] == ["Error: KeyError: 5", "before", "Traceback (most recent call last):"]
    assert lines[3] == '  File "program.py", line 2, in <module>'
    assert told(tool, "print('before')\nraise SystemExit(3)") == "Error: it ended with status 3\nbefore"


def test_the_limits_hold_in_a_programs_children_and_in_every_folder_that_it_can_write():
    tool = jailed()
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'bytearray(2 * 2**30)'])"
    assert "MemoryError" in told(tool, child)
    name = uuid.uuid4().hex
    for folder in ("/tmp", "/dev/shm"):
        assert "File too large" in told(tool, f"open('{folder}/{name}', 'wb').write(bytes(2**21))")
        assert (
            not Path(folder, name).exists()
            and told(tool, f"import os; print(os.path.exists('{folder}/{name}'))") == "False"
        )
    for folder in ("", "/dev"):
        assert "Read-only" in told(tool, f"open('{folder}/{name}', 'w')")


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
