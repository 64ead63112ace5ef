"""debugpy's copy of pydevd. These modules import only in a program that runs under it."""
