name: chat
description: An LLM agent with a session.
model: scripted/model
tools: [shop.write]
concurrency:
  key: key
session:
  key: input.key
context_compression:
  session_history:
    interval: 2
    keep_recent_runs: 1
approval:
  tools:
    - shop.write: param.what == 'refund'
  timeout: 315360000
