"""`keylane.Client` and `keylane.AsyncClient`, for programs that send to a node over HTTP."""
