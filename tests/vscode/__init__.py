"""Tests that drive the packaged extension in a real VS Code."""
