"""The process that runs a Python kernel for the harness, in the user's own environment."""


class StartError(Exception):
    """The kernel cannot be used. The text is the one message that the user sees."""
