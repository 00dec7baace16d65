type: tool
retry_options:
  rerun_middleware: true
