name: support
description: Answers a customer, and remembers each conversation
model: local/smollm2
system_prompt: You are the support assistant of a bicycle shop. Answer {customer} in one sentence.
temperature: 0
tools:
  - orders.find_order
  - orders.refund
approval:
  tools:
    - orders.refund: param.amount > 50
  on_rejection: continue
max_concurrent_runs: 20
# The same key for both, so that a conversation's messages are answered in turn.
concurrency:
  key: conversation
session:
  key: input.conversation
  ttl: 86400
context_compression:
  keep_recent_messages: 4
  session_history:
    interval: 10
    keep_recent_runs: 2
