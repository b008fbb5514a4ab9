"""Fits with a time: the series, their levels, and backtests."""
