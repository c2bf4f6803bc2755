"""How a launch can end early, apart from the errors that users see."""


class Cancelled(Exception):
    """Someone stopped the job on purpose, so it must not restart."""


class Lost(Exception):
    """The scheduler lost a task or a host."""
