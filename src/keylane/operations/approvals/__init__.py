"""Approvals that outlive their runs."""
