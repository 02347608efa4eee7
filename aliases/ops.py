"""Installed beside prcn, so that `import ops` gives `prcn.ops`."""

from prcn.released import alias

alias(__name__)
