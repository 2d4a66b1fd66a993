"""The course. README.md in this folder is the map."""
