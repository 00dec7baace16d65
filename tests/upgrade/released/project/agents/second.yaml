name: second
description: The second member, which needs approval.
type: tool
tool_name: shop.file_away
approval:
  tools: [shop.file_away]
  timeout: 315360000
