"""The errors that pmetal reports as a message, with no traceback."""


class PmetalError(Exception):
    """The base class. An error's text names the cause and the remedy."""

    exit_status = 1


class InputError(PmetalError):
    """The user has to change a flag, file, model or row."""

    exit_status = 2


class RunError(PmetalError):
    """The inputs were accepted, but the work failed."""


class Interrupted(PmetalError):
    """A signal ended the run, after its last finished step was saved."""

    exit_status = 130
