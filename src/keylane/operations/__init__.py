"""What an operator can see and do. The CLI and the API both call these."""
