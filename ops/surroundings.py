"""The name that release 0.1.0 gave to `shortcuts`."""

import sys

from . import shortcuts

sys.modules[__name__] = shortcuts
