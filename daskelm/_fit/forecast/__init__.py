"""What a time column adds to a fit, to an update and to a fitted model.

A fit finds its time steps and its series (`timing`), collects all recent rows of some series
(`panel`), and takes each series' level out of the targets (`normalise`). After the rest of the
model is fitted, `stage` adds exponential smoothers for each series, guided by `backtests`.
"""
