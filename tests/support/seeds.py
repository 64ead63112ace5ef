"""Which generated programs to run."""

import os


def chosen(default):
    """`TF_DAP_TEST_PROGRAMS` is a count, or a range such as `200:400`."""
    return range(*map(int, os.environ.get("TF_DAP_TEST_PROGRAMS", str(default)).split(":")))
