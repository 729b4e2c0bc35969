"""The one exception that reaches the user as a message instead of a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


def one_line(error: BaseException) -> str:
    """Another library's message, for quoting in a `UserError`."""
    return " ".join(str(error).split()) or type(error).__name__
