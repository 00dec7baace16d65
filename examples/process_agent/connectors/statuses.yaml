type: kafka
mode: inbound
config:
  topic: process-statuses
agents: [process]
