name: greeter
description: Greets the customer once, however many events arrive meanwhile.
type: tool
tool_name: orders.greet
max_concurrent_runs: 8
concurrency:
  key: order
  on_conflict: drop
