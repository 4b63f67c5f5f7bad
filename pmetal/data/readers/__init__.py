"""Reads the rows of one file: JSON, CSV, TSV or Parquet."""
