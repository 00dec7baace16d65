name: idempotent
description: A tool that may run again.
type: tool
tool_name: shop.idempotent
