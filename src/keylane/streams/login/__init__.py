"""Logging in to Kafka with a token: OAUTHBEARER with OIDC, and Amazon MSK's IAM."""
