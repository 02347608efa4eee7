"""Installed beside prcn, so that `import datamodules` gives `prcn.datamodules`."""

from prcn.released import alias

alias(__name__)
