name: tracker
description: Keeps an order's tracking page up to date. Only the newest status matters.
type: tool
tool_name: orders.publish
max_concurrent_runs: 8
concurrency:
  key: order
  on_conflict: coalesce
health:
  deliverable: orders.published
