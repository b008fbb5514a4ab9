"""Parsing cells of text as numbers, amounts, dates and durations, and storing many strings."""
