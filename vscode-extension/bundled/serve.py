"""Serve DAP, or with `lsp` the language server, from the extension's own copies of tf-dap and what it needs.

With --check, only say whether this interpreter can. Old Pythons must be able to parse this file.
"""

import os
import sys

OLDEST_PYTHON = (3, 11)

if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        found = sys.version.split()[0]
        sys.exit("tf-dap needs Python 3.11 or newer, and this is Python " + found + ".")
    if sys.argv[1:] == ["--check"]:
        sys.exit(0)

    # Not PYTHONPATH, which the user's program would inherit.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, os.path.join(here, "libs"))
    if sys.argv[1:] == ["lsp"]:
        sys.path.insert(0, os.path.join(here, "lsp-libs"))
    from tf_dap.cli import main

    sys.exit(main(sys.argv[1:]))
