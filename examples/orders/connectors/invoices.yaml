type: kafka
mode: outbound
config:
  topic: invoices
agents: [invoice]
value: output
format: avro
key: order_id
