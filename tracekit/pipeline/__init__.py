"""Running the stages, from the user's inputs to an output. Start at `load.py`."""
