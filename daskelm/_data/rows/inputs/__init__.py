"""Turning a user's arrays, frames and xarray variables into aligned blocks of rows."""
