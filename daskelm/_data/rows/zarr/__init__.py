"""Reading rows from zarr arrays, with checks for lost, damaged and changed chunks."""
