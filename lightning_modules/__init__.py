"""The classifier, its backbones and its callbacks."""

if __name__ == "lightning_modules":
    from prcn.compat.bare_names import alias  # the bare name stands for prcn.lightning_modules

    alias(__name__)
else:
    from .classifier import Classifier

__all__ = ["Classifier"]
