name: orders
type: kafka
mode: inbound
config:
  topic: faust-orders
  auto_offset_reset: earliest
agents: [quote]
