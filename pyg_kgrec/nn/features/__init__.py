"""Input features of the models that have no per-node parameters. See docs/simplerec.md."""
