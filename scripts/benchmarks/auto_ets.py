"""Replace a saved matrix of series by AutoETS's forecasts, on all cores, and print the seconds."""

import sys
import time

import numpy as np
import pandas as pd
from statsforecast import StatsForecast
from statsforecast.models import AutoETS, Naive

if __name__ == "__main__":
    path, season, horizon = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    values = pd.DataFrame(np.load(path)).ffill(axis=1).stack().dropna()
    table = values.rename_axis(["unique_id", "ds"]).reset_index(name="y")
    started = time.perf_counter()
    peer = StatsForecast([AutoETS(season)], freq=1, n_jobs=-1, fallback_model=Naive())
    forecasts = peer.forecast(df=table, h=horizon)
    print(time.perf_counter() - started)
    np.save(path, forecasts["AutoETS"].to_numpy().reshape(-1, horizon))
