"""The same results as the core's plain code, but faster, in less memory, or on more devices."""
