"""A run on disk: its settings, identity, checkpoints and results. Imports no command or model."""
