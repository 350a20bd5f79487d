import sys

from paddle_tp.cli.main import main

sys.exit(main())
