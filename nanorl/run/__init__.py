"""All that surrounds the loop in a real run: devices, folders, checkpoints, signals and progress."""
