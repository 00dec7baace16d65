version: "1.0"
name: read-page
model: scripted/small
description: "Reads a title page"
system_prompt: "Give the title."
