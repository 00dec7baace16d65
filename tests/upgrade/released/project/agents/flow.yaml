name: flow
description: A workflow whose events queue.
type: workflow
workflow: steps.follow
model: scripted/model
concurrency:
  key: key
