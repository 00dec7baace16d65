max_concurrent_runs: 20
retry_options:
  initial_delay: 0.5
