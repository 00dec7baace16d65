type: kafka
mode: inbound
config:
  topic: shop.public.orders
  auto_offset_reset: earliest
format: debezium
agents: [invoice]
when: input.op in ['r', 'c', 'u', 'd']
event_id: [source.lsn, source.schema, source.table, op, row.id, _kafka.key]
