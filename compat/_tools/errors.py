"""The failure that the command line prints in one line, without a traceback."""

EXIT_ERROR = 2


class ToolError(Exception):
    """Bad input to a command. The message names the cause."""
