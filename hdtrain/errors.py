"""The one error that the command line shows without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the key or file, the value and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
