"""What any program needs: errors and messages, safe writes, flags, signals, and importing a user's file."""
