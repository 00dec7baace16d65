version: "1.0"
name: donation-pipeline
type: sequential
description: "Scan, classify, describe, shelve"
agents:
  - scan-donation
  - classify-book
  - describe-book
  - shelve-book
