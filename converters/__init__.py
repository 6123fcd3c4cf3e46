"""Converters: tables in, one file out. A converter knows no input format."""
