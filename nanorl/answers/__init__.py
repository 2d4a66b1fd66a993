"""The answer check: whether a response gives the gold answer."""
