name: invoice
description: Keeps each order's invoice in step with the order.
type: tool
tool_name: invoices.draw_up
concurrency:
  key: row.id
