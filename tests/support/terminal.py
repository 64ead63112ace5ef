"""Runs a command as a person at a terminal would, with the answers to pdb typed ahead."""

import os
import subprocess

from support.client import PATIENCE_SECONDS, QUIET


def typed(command, *answers, **options):
    """Gives the exit status and all that was printed."""
    done = subprocess.run(
        [str(part) for part in command],
        input="".join(f"{answer}\n" for answer in answers),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | QUIET,
        timeout=PATIENCE_SECONDS,
        **options,
    )
    return done.returncode, done.stdout
