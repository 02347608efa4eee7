"""The classifier, its backbones and its callbacks."""

from .classifier import Classifier

__all__ = ["Classifier"]
