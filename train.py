#!/usr/bin/env python
"""The command line, from a checkout. Installed, it is `prcn`."""

from prcn.cli import main

if __name__ == "__main__":
    main()
