"""Tensors as text, as pages of rows and as boxes of cells."""
