"""Side files: telling them by content, and reading the saved output of `xl` and `ps`."""
