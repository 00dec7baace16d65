name: latest
description: A workflow whose events coalesce.
type: workflow
workflow: steps.follow
concurrency:
  key: key
  on_conflict: coalesce
