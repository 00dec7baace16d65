name: ledger
description: Books every change to an order, in order.
type: tool
tool_name: orders.book
max_concurrent_runs: 8
concurrency:
  key: order
  on_conflict: queue
health:
  deliverable: orders.booked
