version: "1.0"
name: describe-book
description: "Writes a shelf label"
system_prompt: "Write a label."
