"""What a model needs to predict later times: series, their levels, and backtests."""
