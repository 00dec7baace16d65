version: "1.0"
name: scan-donation
type: tool
description: "Has the title page of a donation read"
tool_name: intake.scan
