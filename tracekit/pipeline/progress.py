"""How long work tells a front end how far it is."""


class Progress:
    """Shows nothing. The command line overrides each method."""

    def begin(self, stage: str, total_bytes: int | None = None) -> None:
        """Start a stage, which ends the one before."""

    def advance(self, byte_count: int) -> None:
        """Count more bytes of the current stage as done."""

    def end(self) -> None:
        """Stop showing it, before anything else is printed."""
