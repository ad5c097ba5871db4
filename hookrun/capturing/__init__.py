"""Hooks, probes and switches, put on a model for a `with` block and taken off after it."""
