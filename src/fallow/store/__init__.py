"""The store: a folder of Parquet files. docs/formats.md describes it."""
