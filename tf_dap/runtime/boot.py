"""The adapter has debugpy execute this file in the program, before the program's first line.

It loads the package from beside itself, so the program's interpreter needs no installed tf-dap and
`sys.path` stays as it is.
"""

from __future__ import annotations

import importlib.util
import os
import sys


def boot(log_file: str | None, **options: bool) -> None:
    """Start the runtime under debugpy. `options` are the launch's, by their names in `start.Options`."""
    if "tf_dap" not in sys.modules:
        package = os.path.dirname(os.path.dirname(__file__))
        spec = importlib.util.spec_from_file_location("tf_dap", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        sys.modules["tf_dap"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["tf_dap"])
    from tf_dap.runtime import start

    start.under_debugpy(start.Options(**options, log_file=log_file))
