"""From files, or rows in Python, to problems."""
