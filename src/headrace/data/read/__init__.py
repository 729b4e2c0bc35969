"""File readers, which stream records from JSON, CSV, Parquet, Arrow and text files."""
