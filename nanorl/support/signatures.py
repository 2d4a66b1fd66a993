"""The parameters of a user's function."""

import functools
import inspect
import sys

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # An annotation may name something that is imported only for type checkers. `inspect` would raise a NameError.
    signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature
