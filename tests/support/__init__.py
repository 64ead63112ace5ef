"""Drives real debug adapters as an editor does."""
