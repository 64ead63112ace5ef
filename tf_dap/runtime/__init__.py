"""Joins the recorder, the walker and a debugger inside the user's program."""
