"""Linear algebra for ridge regression. Nothing here knows of attention, disks or Dask."""
