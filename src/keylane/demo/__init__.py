"""`keylane demo`: a burst of order events, through all four modes, on embedded services."""
