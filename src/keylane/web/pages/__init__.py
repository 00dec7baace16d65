"""The dashboard's pages. They only read: their buttons call the API."""
