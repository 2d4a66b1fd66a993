"""Settings, the assembly of a run, `Run` itself, and the commands."""
