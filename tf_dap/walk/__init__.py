"""Runs an armed graph on the calling thread, as compiled stretches between the places where it may stop."""
