"""Arrays in, arrays out: no Dask, pandas or scikit-learn."""
