"""Message-passing layers, one per file."""
