import sys

from ppdp.cli.main import main

sys.exit(main())
