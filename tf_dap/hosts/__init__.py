"""The debuggers that show shadow frames. Every private name of pydevd and pdb is in this package."""
