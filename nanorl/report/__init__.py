"""Metrics, plots and progress. The learning code does not depend on any of it."""
