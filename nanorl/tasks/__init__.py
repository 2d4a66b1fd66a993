"""Tasks in text: problems as tokens, their environments, their rewards, and the built-in tasks."""
