"""Runs calls under a cap on memory and CPU time: `python -m tests.capped module:function`. Linux only.

The function yields (a name, a call). This prints each call's error message as JSON, or null if it had none.
"""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

from nanorl import UserError

MEMORY, SECONDS = 500 * 10**6, 20  # beyond what the imports took; for each call


def main():
    module, _, function = sys.argv[1].partition(":")
    calls = getattr(importlib.import_module(module), function)(*map(Path, sys.argv[2:]))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    said = {}
    for name, call in calls:
        print(name, file=sys.stderr, flush=True)  # the last name is that of the call that broke a cap
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS, resource.RLIM_INFINITY))
        try:
            call()
            said[name] = None
        except UserError as error:
            said[name] = str(error)
    print(json.dumps(said))


if __name__ == "__main__":
    main()
