import sys

from foothill._cli.main import main

sys.exit(main())
