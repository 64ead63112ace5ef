"""What debugpy's pydevd and PyCharm's have in common. They are forks of one debugger, with the same module names."""
