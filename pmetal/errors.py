"""The failures that are reported as a message, with no traceback."""


class PmetalError(Exception):
    """Its text names the cause and the remedy."""

    exit_status = 1


class InputError(PmetalError):
    """A flag, file, model or row that the user has to change."""

    exit_status = 2


class RunError(PmetalError):
    """Work that started well and cannot go on."""


class Interrupted(PmetalError):
    """A signal ended the run, after its last finished step was saved."""

    exit_status = 130
