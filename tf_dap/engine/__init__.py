"""Runs an armed graph function: a stop's values are computed on the side, and the original ops do the real work.

docs/architecture.md follows one call through it. Then read `plan`, `subgraph`, `compiler`, `segment`, `target`,
`values`, `live_call` and `walk`, in that order.
"""
