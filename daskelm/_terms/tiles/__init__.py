"""Tile neurons: millions of sparse ones, of which a row lights one per tiling."""
