import sys

from foothill._cli import main

sys.exit(main())
