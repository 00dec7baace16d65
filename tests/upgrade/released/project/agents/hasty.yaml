name: hasty
description: Runs out of time.
type: tool
tool_name: shop.dawdle
timeout: 5
