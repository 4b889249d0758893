"""The exception for errors that the user must fix.

It has a package of its own because the other three all raise it, and the command line must import
it without torch.
"""

__all__ = ["RefusalError"]


class RefusalError(ValueError):
    """A model, a file, an option or the host cannot be used as it is.

    Its message names the cause and the remedy. Users see it alone, without a traceback.
    """
