"""Where Foothill is installed."""

import os
import sys

# An editable install has two of each: the sources, and what the build made.
PACKAGE_FOLDERS: list[str] = list(sys.modules["foothill"].__path__)
COMPAT_FOLDERS = [os.path.realpath(os.path.join(root, "compat")) for root in PACKAGE_FOLDERS]
