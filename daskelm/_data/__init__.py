"""Where rows come from and go to, and the Dask graphs that visit them."""
