# daskelm train --config job.yaml
# Each key is a flag of `daskelm train`, and a flag overrides its key.
data:
  path: /data/sales.zarr # every worker must see it under this path
  target: price
model:
  neurons: 1000 # a plain ELM; without this key, the best model
  alpha: auto
  seed: 0
cluster:
  wait: 600 # seconds for a first worker; the address comes from a flag or DASK_SCHEDULER_ADDRESS
output:
  path: /data/sales.elm
  checkpoint: /data/sales.checkpoint
