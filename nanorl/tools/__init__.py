"""Tools that a model may call in the middle of an episode. docs/environments.md describes them."""
