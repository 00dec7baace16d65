name: reconcilable
description: A tool that can ask its destination.
type: tool
tool_name: shop.reconcilable
