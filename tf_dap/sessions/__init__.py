"""Stops in `Session.run`.

A session's state cannot be reached from outside it, so its graph is not walked. The session runs a copy of the
user's graph instead, and an armed run executes clones of its ops with probes between them that call back.
"""
