"""The exception that means a refusal.

It stands apart because all three packages raise it, and the command line needs it without torch.
"""

__all__ = ["RefusalError"]


class RefusalError(ValueError):
    """A model, a file, an option or the host cannot be used as it is.

    Its message names the cause and the remedy. Users see it alone, without a traceback.
    """
