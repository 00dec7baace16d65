name: stock
description: Keeps count of one product, one change at a time.
type: workflow
workflow: stock.change
concurrency: {key: sku}
state: true
max_concurrent_runs: 50
