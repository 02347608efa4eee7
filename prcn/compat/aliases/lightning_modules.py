"""Installed beside prcn, so that `import lightning_modules` gives `prcn.lightning_modules`."""

from prcn.compat.bare_names import alias

alias(__name__)
