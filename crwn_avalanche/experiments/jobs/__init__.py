"""Running several runs or trials at once, on this machine or on a Dask cluster."""
