"""Stores: a folder of Parquet files and a manifest."""
