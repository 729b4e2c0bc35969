"""The one exception that reaches the user as a message instead of a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""
