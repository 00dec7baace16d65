name: first
description: The first member of the sequence.
type: tool
tool_name: shop.handle
