"""Data with named columns, whatever its format: their types, and those that a job uses."""
