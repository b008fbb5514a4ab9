"""What a time adds to a fit, to an update and to a fitted model.

A fit settles its `timing`, collects a `panel` of whole series, and `normalise`s the targets. After
the ordinary terms are fitted, `stage` adds the series' states, guided by `backtests`.
"""
