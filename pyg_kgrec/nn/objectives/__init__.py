"""Samplers and losses that the embedding models share."""
