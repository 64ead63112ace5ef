"""Joins the recorder, the engine and a debugger inside the user's program."""
