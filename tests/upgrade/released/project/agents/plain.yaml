name: plain
description: A tool that declares nothing.
type: tool
tool_name: shop.handle
concurrency:
  key: key
health:
  deliverable: shop.is_written
