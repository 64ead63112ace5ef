"""Stops in a terminal, through pdb."""
