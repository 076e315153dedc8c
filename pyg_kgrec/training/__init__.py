"""The training loop, ranking and metrics."""
