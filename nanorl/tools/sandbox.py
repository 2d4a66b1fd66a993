"""Running a model's Python in a child process, inside bubblewrap where that works."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nanorl.support.console import UserError, warn

MEMORY_BYTES, FILE_BYTES, SHOWN_BYTES = 2**30, 2**20, 2**13
# The child limits itself, so that no code runs between our fork and its exec. Its output is a file, under the same cap.
# It then becomes `python program.py`, which keeps the limits.
_LIMIT = f"""
import os, resource, sys
for limit, most in [("CORE", 0), ("FSIZE", {FILE_BYTES}), ("CPU", int(sys.argv[1])), ("AS", {MEMORY_BYTES})]:
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
    except ValueError:  # macOS has no limit on memory
        pass
os.execv(sys.argv[2], sys.argv[2:])
"""
# Threads would otherwise reserve more than the memory limit.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


def python_tool(seconds: float, allow_unsandboxed: bool) -> Callable[[str], str]:
    bwrap, fault = shutil.which("bwrap"), "bubblewrap is not installed"
    if bwrap:
        try:
            _run("pass", 30, bwrap)
        except (RuntimeError, OSError) as error:
            bwrap, fault = None, f"bubblewrap does not work here ({error})"
    if not bwrap:
        risk = "the model's code can read and change your files, and use the network"
        if not allow_unsandboxed:
            raise UserError(f"--tools python: {fault}. Install it, or give --unsandboxed-python, with which {risk}.")
        warn(f"{fault}, so {risk}.")

    def python(code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept from one call to the next.

        code: the whole program
        """
        return _run(str(code), seconds, bwrap)

    return python


def _jail(bwrap: str, scratch: str, temporary: str) -> list[str]:
    """No network, no other processes, and no files but the system's programs, this Python and two empty folders."""
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
    command += ["--bind", temporary, "/tmp", "--bind", temporary, "/dev/shm"]  # multiprocessing keeps its locks there
    python = [
        Path(root, part) for root in (sys.base_prefix, sys.prefix) for part in ("bin", "lib", "lib64", "pyvenv.cfg")
    ]
    for path in map(str, ["/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", *python]):
        command += ["--ro-bind-try", os.path.realpath(path), path]
    # The root and /dev are memory, which the limit on the process would not count.
    return [*command, "--bind", scratch, "/scratch", "--chdir", "/scratch", "--remount-ro", "/dev", "--remount-ro", "/"]


def _run(code: str, seconds: float, bwrap: str | None) -> str:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        tempfile.TemporaryFile() as output,
    ):
        Path(scratch, "program.py").write_text(code, encoding="utf-8", errors="replace")
        command = [sys.executable, "-s", "-u", "-X", "utf8", "program.py"]
        if importlib.util.find_spec("resource"):  # Windows has no such limits
            command = [sys.executable, "-I", "-S", "-c", _LIMIT, str(int(seconds) + 2), *command]
        if bwrap:
            command = [*_jail(bwrap, scratch, temporary), *command]
        needed = {name: value for name, value in os.environ.items() if name == "SYSTEMROOT"}  # by Windows
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env=_ENVIRONMENT | needed,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        status = child.returncode
        with suppress(ProcessLookupError, PermissionError):  # its children too, even after a clean exit
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait()
        size = output.seek(0, os.SEEK_END)
        output.seek(max(0, size - SHOWN_BYTES) if status else 0)  # an error is at the end
        printed = output.read(SHOWN_BYTES).decode(errors="replace").rstrip()
    if size >= FILE_BYTES:
        raise RuntimeError(f"it printed more than {FILE_BYTES:,} bytes")
    if status is None:
        raise RuntimeError(f"it ran for more than {seconds:g} seconds")
    if status:
        folder = "/scratch" if bwrap else os.path.realpath(scratch)  # a random name would make replies differ
        raise RuntimeError(_failure(printed.replace(folder + os.sep, ""), status))
    return printed or "(it printed nothing)"


def _failure(printed: str, status: int) -> str:
    """All that it printed, but the cause first, because a long reply loses its end."""
    before, _, last_line = printed.rpartition("\n")
    if '  File "' in before:  # a traceback
        return f"{last_line}\n{before.rstrip()}"
    return f"it ended with status {status}\n{printed}".rstrip()
