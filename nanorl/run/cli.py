"""The `nanorl` command, and how it ends."""

import io
import os
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from nanorl.report.command import ReportConfig, report
from nanorl.run.config import Config
from nanorl.run.dry_run import dry_run
from nanorl.run.help import help_page
from nanorl.run.sample import SampleConfig, sample
from nanorl.run.training import train
from nanorl.support import signals
from nanorl.support.console import TrainingStopped, UserError, brief, printable
from nanorl.support.flags import parse_flags
from nanorl.support.version import __version__

_USAGE = """usage: nanorl train [flags]            train a model
       nanorl sample [flags] [prompt]  continue a prompt, or evaluate a model
       nanorl report RUN_OR_LOG...     say what a run is doing
Add --help to any for its flags."""
_SECONDS_TO_EXIT = 5
_ENDINGS = (UserError, TrainingStopped, KeyboardInterrupt, BrokenPipeError)  # they need no traceback


@contextmanager
def command_line() -> Iterator[Config]:
    """For train.py: the Config that the script's flags give. In the block, a known error ends it with a message."""
    _escape_what_the_terminal_lacks()
    try:
        config = _train_config(sys.argv[1:])
        if config.dry_run:
            dry_run(config)
            sys.exit(0)
        yield config
    except _ENDINGS as ending:
        _exit(_explain(ending))


def main_and_exit(argv: Sequence[str] | None = None) -> NoReturn:
    _exit(main(argv))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    command, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    _escape_what_the_terminal_lacks()
    try:
        if command == "train":
            train(_train_config(flags))
        elif command == "sample":
            sample(SampleConfig(**parse_flags(SampleConfig, flags, program="nanorl sample", positional="prompt")))
        elif command == "report":
            report(ReportConfig(**parse_flags(ReportConfig, flags, program="nanorl report", positional="inputs")))
        elif command in ("-h", "--help", "--version"):
            print(f"nanorl {__version__}" if command == "--version" else _USAGE)
        else:
            raise UserError(f"expected train, sample or report, not {brief(command)}.\n{_USAGE}")
    except _ENDINGS as ending:
        return _explain(ending)
    return 0


def _train_config(flags: Sequence[str]) -> Config:
    return Config(**parse_flags(Config, flags, program="nanorl train", page=help_page("--help-all" in flags)))


def _escape_what_the_terminal_lacks() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model may say what the terminal's encoding cannot
            stream.reconfigure(errors="backslashreplace")


def _exit(status: int) -> NoReturn:
    """After a failure or a stop, the process ends even if a thread or a worker of the user's code is still hanging."""
    if status:
        deadline = threading.Timer(_SECONDS_TO_EXIT, signals.end_process, [status])
        deadline.daemon = True
        deadline.start()
    sys.exit(status)


def _explain(ending: BaseException) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for a run that could not go on."""
    if isinstance(ending, UserError):
        return _fail(f"error: {ending}", 2)
    if isinstance(ending, TrainingStopped):
        return _fail(str(ending), ending.status)
    if isinstance(ending, KeyboardInterrupt):
        return _fail("stopped by Ctrl-C.", 130)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # a broken pipe, as in `nanorl sample ... | head`
    return 0


def _fail(message: str, status: int) -> int:
    if _first_to_say(message.partition("\n")[0]):
        print(printable(message), file=sys.stderr, flush=True)
    return status


def _first_to_say(line: str) -> bool:
    """Most errors reach every rank, and some only one. Whichever rank leaves a mark in torchrun's folder speaks."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
        return True
    try:
        shared = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1]  # that is ATTEMPT/RANK/error.json
        (shared / f"nanorl-{zlib.crc32(ascii(line).encode())}").touch(exist_ok=False)
    except (KeyError, IndexError, OSError) as error:
        return not isinstance(error, FileExistsError)
    return True
