"""Runs an armed graph function: a stop's values are computed on the side, and the original ops do the real work.

Read `plan`, `values`, `segment`, `checks` and `walk`, in that order. `target` is what a stop sees.
"""
