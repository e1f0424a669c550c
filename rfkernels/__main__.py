"""Lets ``python -m rfkernels`` stand in for the ``rfkernels`` command."""

import sys

from rfkernels._cli import main

if __name__ == "__main__":
    sys.exit(main())
