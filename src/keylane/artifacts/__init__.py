"""Large values and files, in a folder or in S3."""
