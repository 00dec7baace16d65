type: kafka
mode: inbound
config:
  topic: orders
agents: [ledger, greeter, tracker, notifier]
