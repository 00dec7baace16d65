type: kafka
mode: inbound
config:
  topic: orders-golden
agents: [plain]
event_id: id
dedupe_for: 315360000
