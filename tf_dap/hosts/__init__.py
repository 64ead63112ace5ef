"""The debuggers that show shadow frames. Every private name of pydevd and pdb is in this package.

`debugpy`, `pycharm` and `terminal` each drive one debugger. `pydevd` holds what the first two share, and the modules
beside them what all three do.
"""
