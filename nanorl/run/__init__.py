"""All that surrounds the loop in a real run: settings, commands, devices, the run folder and checkpoints."""
