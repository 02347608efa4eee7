"""The errors that a user of the layers can fix."""

CHANGED_SINCE_FORWARD = (
    "A parameter's shape or type has changed since the forward pass. Call backward() first."
)


class LayerError(ValueError):
    """An argument or an input does not fit the layer."""

    user_can_fix = True  # so the command line prints the message without a traceback


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run."""

    user_can_fix = True
