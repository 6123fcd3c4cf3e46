class HeaderBlocks:
    """One direction's blocks. Indices count from the newest entry, so those we saw are right.

    For the same reason, it does no harm to keep an entry after the sender has evicted it.
    """

    def forget(self) -> None:
        """Note that a block may have been missed, which could have shifted every index."""

    def decode(self, block: bytes) -> dict[bytes, bytes]:
        """Return the wanted fields that can be known, up to any cut or damage."""
