version: "1.0"
name: shelve-book
type: tool
description: "Puts the label on a shelf"
tool_name: intake.shelve
