"""Reading the data files that the commands take, and writing those that they produce.

Reading starts at a `DataSpec`. It lists the user's files, opens them by their format as a data
set, and selects the columns that a command uses. The data set then gives its rows lazily, in
*blocks*, each of which one Dask task reads. The package `output` does the writing.
"""
