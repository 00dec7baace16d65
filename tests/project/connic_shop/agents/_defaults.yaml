version: "1.0"
type: llm
model: scripted/large
temperature: 0
max_concurrent_runs: 4
retry_options:
  attempts: 2
  initial_delay: 0
  max_delay: 1
guardrails:
  input:
    - type: regex
      mode: block
      config:
        patterns:
          - pattern: "sudo .*"
            message: "No commands, please."
