"""The kit for teachers: notebooks, handouts and marking. README.md is its guide."""
