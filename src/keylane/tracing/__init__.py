"""OpenTelemetry spans for runs, steps and model requests."""
