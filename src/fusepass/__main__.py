"""`python -m fusepass`, which is the `fusepass` command."""

import sys

from fusepass.tools.cli import main

sys.exit(main())
