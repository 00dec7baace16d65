"""`keylane demo`: a burst of order events, through all three modes, on embedded services."""
