name: archive
description: Names a recording, copies it to the library, and writes it to a device once approved.
type: workflow
workflow: archive.archive
model: openai/gpt-4o-mini
max_concurrent_runs: 4
concurrency:
  key: device
health:
  deliverable: archive.is_on_device
