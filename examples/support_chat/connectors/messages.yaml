type: kafka
mode: inbound
config:
  topic: support-messages
agents: [support]
