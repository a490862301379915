"""The verifier: the HTTP service, its client, its page, and signing."""
