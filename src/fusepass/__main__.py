import sys

from fusepass.tools.cli import main

sys.exit(main())
