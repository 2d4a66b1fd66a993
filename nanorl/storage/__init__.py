"""The run folder and its checkpoints, in the format of this release and of every earlier one."""
