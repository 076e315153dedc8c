def recommend_command() -> None:
    """Recommend items."""
