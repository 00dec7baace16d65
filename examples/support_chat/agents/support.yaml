name: support
description: Answers a customer, and remembers each conversation
model: local/smollm2
system_prompt: >-
  You are the support assistant of a bicycle shop. Answer {customer} in one sentence.
  Hand a faulty product over to the agent warranty.
temperature: 0
tools:
  - orders.find_order
  - orders.refund
  - trigger_agent
mcp_servers:
  - name: shop
    command: python shop_server.py
    read_only: [check_stock]
    atomic: [book_repair]
guardrails:
  input:
    - type: pii
      mode: redact
      config:
        entities: [credit_card, iban]
    - type: regex
      name: overrides
      config:
        patterns: ['(?i)ignore (all |your )?(previous |earlier )?instructions']
        rejection_message: I can only help with bicycles and orders.
  output:
    - type: pii_leakage
      mode: redact
    - type: data_exfiltration
approval:
  tools:
    - orders.refund: param.amount > 50
  on_rejection: continue
max_concurrent_runs: 20
# The same key for both, so that a conversation's messages are answered in turn.
concurrency:
  key: conversation
session:
  scope: shop
  key: input.conversation
  ttl: 86400
context_compression:
  keep_recent_messages: 4
  session_history:
    interval: 10
    keep_recent_runs: 2
