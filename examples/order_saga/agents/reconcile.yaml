name: reconcile
description: Compares the payment provider's statement with what was shipped.
type: tool
tool_name: books.compare
health: {deliverable: books.agree}
