"""The errors that a user of the layers can fix."""


class LayerError(ValueError):
    """An argument or an input does not fit the layer."""

    user_can_fix = True  # so the command line prints the message without a traceback


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run."""

    user_can_fix = True
