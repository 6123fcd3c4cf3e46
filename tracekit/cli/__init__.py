"""The command line: arguments and display only. Heavy imports wait until a command runs."""
