name: paused
description: An operator has paused it.
type: tool
tool_name: shop.handle
