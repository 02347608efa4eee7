"""The errors that a user can fix. Each message names the cause and the fix.

The command line prints these without a traceback. Any other error is a bug, and keeps it.
The layers' own are in `prcn.ops.errors`, since that package stands alone.
"""


class UserError(Exception):
    user_can_fix = True


class SettingsError(UserError, ValueError):
    """A flag, a config or an argument is wrong."""


class DataError(UserError, ValueError):
    """A data set cannot be used as it is."""


class CheckpointError(UserError, ValueError):
    """A checkpoint is damaged, or does not fit what it is used for."""


class MissingFileError(UserError, FileNotFoundError):
    """A file or folder that was named is not there."""


class FolderTakenError(UserError, FileExistsError):
    """A folder holds work that must not be overwritten."""


class StorageError(UserError, OSError):
    """A file could not be written or downloaded."""


class DivergedError(UserError, FloatingPointError):
    """A loss or a weight is not finite."""
