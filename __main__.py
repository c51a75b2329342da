"""python -m winnow_attention COMMAND"""

import sys

from .cli.main import main

sys.exit(main())
