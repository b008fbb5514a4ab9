"""Rows as compact codes, which every sparse term reads."""
