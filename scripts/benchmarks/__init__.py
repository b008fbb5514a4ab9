"""The suites of benchmark.py, and the data that it shares with reproduce.py."""
