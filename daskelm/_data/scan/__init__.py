"""The first pass over a table, which finds out what its columns hold and samples its rows."""
