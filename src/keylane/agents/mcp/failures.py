"""The ways in which a request to a server fails, by what is known of its effect."""

from keylane.errors import KeylaneError


class NotSent(Exception):
    """It never reached a tool, so nothing happened."""

    def __init__(self, cause: str, *, denied: bool = False, retry_after: float | None = None):
        super().__init__(cause)
        self.denied = denied  # the same request would be refused again
        self.retry_after = retry_after


class ToolFailed(KeylaneError):
    """The server answered that the tool failed. It does not say how far the tool had got."""


class NoAnswer(KeylaneError):
    """It may have reached the tool, and no usable answer came."""
