def train_command() -> None:
    """Train a model."""
