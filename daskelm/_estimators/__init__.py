"""The scikit-learn surface: parameters, docstrings and fitted attributes."""
