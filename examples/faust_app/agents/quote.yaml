name: quote
description: Prices an order.
type: tool
tool_name: pricing.quote
max_concurrent_runs: 4
concurrency:
  key: order_id
