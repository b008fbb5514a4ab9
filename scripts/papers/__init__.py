"""The experiments of reproduce.py."""
