name: notifier
description: Tells the customer of all that has just happened to an order, in one message.
type: tool
tool_name: orders.notify
max_concurrent_runs: 8
concurrency:
  key: order
  on_conflict: collect
  debounce: 1
