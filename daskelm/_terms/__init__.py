"""The terms of a model, whose sum is its score: its output before the inverse link function.

Each kind of term has a folder. `base` says what they all can do, and `stage` how a fit adds one.
"""
