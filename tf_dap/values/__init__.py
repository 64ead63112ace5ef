"""Tensors as text and as pages of rows."""
