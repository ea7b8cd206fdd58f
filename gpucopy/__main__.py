import sys

from gpucopy.cli import main

sys.exit(main())
