name: warranty
description: Takes over from support when something that was bought is faulty
model: local/smollm2
system_prompt: >-
  You handle the warranty claims of a bicycle shop. The conversation so far says what is faulty.
  Open a claim, and give its number in one sentence.
temperature: 0
tools:
  - claims.open_claim
max_concurrent_runs: 20
# With the same scope as support, it sees the conversation, and later messages see what it did.
# A handover gives it the key of that conversation.
concurrency:
  key: conversation
session:
  scope: shop
  key: input.conversation
  ttl: 86400
