"""Saving, verifying and loading checkpoints."""
