type: kafka
mode: outbound
config:
  topic: shipments-golden
agents: [plain]
