import sys

from zshard.cli.main import main

sys.exit(main())
