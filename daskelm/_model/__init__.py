"""A whole model: fitting, merging and using it."""
