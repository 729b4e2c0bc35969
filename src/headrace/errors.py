"""The exceptions that reach the user as a message instead of a traceback."""

import unicodedata

_CONTROLS = ("Cc", "Cf", "Cs", "Zl", "Zp")


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy, on one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # It may quote a name or a key from someone else's files.


class StepDataError(UserError):
    """A step's data could not be read or made. All ranks raise it, and the weights are sound, so a run saves them."""


def printable(text: str, also: tuple[str, ...] = ()) -> str:
    """Spells out the characters that a terminal would obey or hide, and those in `also`."""
    return "".join(
        c.encode("unicode_escape").decode() if c in also or unicodedata.category(c) in _CONTROLS else c for c in text
    )


def one_line(error: BaseException) -> str:
    """Another library's message, for quoting in a `UserError`."""
    return " ".join(str(error).split()) or type(error).__name__
