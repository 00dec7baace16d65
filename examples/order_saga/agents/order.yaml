name: order
description: Holds an order's stock, waits for its payment, and ships it.
type: workflow
workflow: orders.fulfil
concurrency: {key: id}
max_concurrent_runs: 50
