"""The state of each series in a forecast: its time axis, its smoothers and their forecasts."""
