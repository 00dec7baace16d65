"""Connectors of `type: cron`: their fields, and the times at which they tick."""
