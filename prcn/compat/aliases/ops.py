"""Installed beside prcn, so that `import ops` gives `prcn.ops`."""

from prcn.compat.bare_names import alias

alias(__name__)
