"""Reading Parquet files, and the logs that say which files of a folder belong to its table."""
