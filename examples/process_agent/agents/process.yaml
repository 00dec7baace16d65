name: process
description: Follows each process, and reports on its newest status
model: local/smollm2
system_prompt: You follow one business process. Say in one sentence what its newest status is.
temperature: 0
tools:
  - processes.escalate: input.status == "failed"
max_concurrent_runs: 20
# A burst of events during a run leads to one more run, with the newest of them.
concurrency:
  key: process_id
  on_conflict: coalesce
session:
  key: input.process_id
  ttl: 604800
context_compression:
  session_history:
    interval: 4
