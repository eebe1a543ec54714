"""Where Foothill is installed."""

import sys

# An editable install has two: the sources, and what the build made.
PACKAGE_FOLDERS: list[str] = list(sys.modules["foothill"].__path__)
