"""Installed beside prcn, so that `import datamodules` gives `prcn.datamodules`."""

from prcn.compat.bare_names import alias

alias(__name__)
