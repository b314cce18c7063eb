import sys

from fusepass.cli import main

sys.exit(main())
