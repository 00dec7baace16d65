version: "1.0"
name: front-desk
description: "Answers a member of the library"
fallback_model: scripted/small
system_prompt: |
  You serve {member} on the {plan} plan. Leave {unknown} as it is.
timeout: 120
max_iterations: 8
reasoning_effort: auto
reasoning_budget: 4096
tools:
  - books.find_*
  - books.cover
  - books.close_desk
  - books.remind
  - money.fees.waive: context.plan in {'gold', 'staff'} and input.options != {}
  - money.fees.erase: context.plan is not null and context.plan == 'staff'
  - trigger_agent
discoverable_tools:
  - archive.*
guardrails:
  run_after_on_block: false
  input:
    - type: pii
      mode: redact
      config:
        entities: [email, phone]
    - type: custom
      name: no_shouting
      mode: block
  output:
    - type: system_prompt_leakage
      mode: block
    - type: pii_leakage
      mode: redact
    - type: data_exfiltration
      mode: warn
      config:
        allowed_domains: [example.com]
session:
  key: context.chat_id
  ttl: 86400
context_compression:
  enabled: true
  keep_recent_messages: 12
  max_prompt_tokens: 100000
  session_history:
    interval: 40
    keep_recent_runs: 1
concurrency:
  key: chat_id
  on_conflict: queue
approval:
  tools:
    - waive: param.amount > 50
  timeout: 3600
  message: "Waive this fee?"
  on_rejection: continue
