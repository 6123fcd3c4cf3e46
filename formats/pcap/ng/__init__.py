"""The pcapng format: sections of blocks, with several interfaces, options and statistics."""
