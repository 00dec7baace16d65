"""The worker role: it claims runs under a lease, and hosts them."""
