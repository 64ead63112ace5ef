"""Reads and writes FunctionDefs, and holds what is known about kinds of op. Nothing here runs a graph."""
