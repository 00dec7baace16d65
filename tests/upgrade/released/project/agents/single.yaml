name: single
description: A workflow whose events are dropped.
type: workflow
workflow: steps.follow
concurrency:
  key: key
  on_conflict: drop
