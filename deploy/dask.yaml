# For the scheduler, the workers and the client alike: export DASK_CONFIG=/path/to/this/file
# An environment variable overrides any key, as in DASK_DISTRIBUTED__COMM__TLS__CA_FILE.
distributed:
  comm:
    # Whoever reaches the scheduler's port can run any code, and TLS is Dask's only
    # authentication. This refuses every peer without a certificate from our authority.
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: /etc/daskelm/tls/ca.pem
      scheduler: &identity
        cert: /etc/daskelm/tls/cert.pem
        key: /etc/daskelm/tls/key.pem
      worker: *identity
      client: *identity
    timeouts:
      # How long a client tries to reach the scheduler before it gives up with an error.
      connect: 30s
      # A host that drops off the network closes no socket, so silence must count as failure.
      tcp: 30s
    retry:
      # Ask again after a dropped connection, before treating the peer as dead.
      count: 3

  scheduler:
    # Hand a worker one block per thread and queue the rest, so that blocks do not pile up.
    worker-saturation: 1.0
    # Pre-empted workers are normal in a job queue. A task is blamed only after this many die on it.
    allowed-failures: 10
    # Redo a silent worker's tasks after this long. Dask's five minutes would stall a whole pass.
    worker-ttl: 60s
    # Fail a job that has had no worker at all for this long, in place of waiting for ever.
    no-workers-timeout: 10m

  admin:
    # Each of these wakes Python many times a second in every process, and takes the GIL from a task.
    tick:
      interval: 500ms
    system-monitor:
      gil:
        enabled: false

  worker:
    # So does the sampling profiler. Turn it on to fill the dashboard's Profile page.
    profile:
      enabled: false
    # Shares of --memory-limit. Most of a task's memory is BLAS buffers, which Dask can neither see
    # nor spill, so spilling starts early and pausing, which would stall them, late.
    memory:
      target: 0.35
      spill: 0.7
      pause: 0.85
      terminate: 0.95

  nanny:
    pre-spawn-environ:
      # Dask's threads already use the cores; BLAS threads on top would fight over them.
      OMP_NUM_THREADS: 1
      MKL_NUM_THREADS: 1
      OPENBLAS_NUM_THREADS: 1
      # Dask's default of 64 KiB returns each batch buffer to the system, to be faulted in again.
      MALLOC_TRIM_THRESHOLD_: 134217728
      MALLOC_MMAP_THRESHOLD_: 33554432
