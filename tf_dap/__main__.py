import sys

from tf_dap.cli import main

sys.exit(main())
