"""Readers: one package for each format. A reader knows its format and nothing else."""
