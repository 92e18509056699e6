"""`python -m trtllmd`"""

import sys

from trtllmd.cli.main import main

sys.exit(main())
