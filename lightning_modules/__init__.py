"""The classifier with its backbones, an example of another task, and the callbacks."""

if __name__ == "lightning_modules":
    from prcn.compat.bare_names import alias  # the bare name stands for prcn.lightning_modules

    alias(__name__)
else:
    from .classifier import Classifier
    from .denoiser import Denoiser

__all__ = ["Classifier", "Denoiser"]
