"""The verifier's routes, for its server and its clients."""

DETECT = "/v1/watermark/detect"
PLAIN_DETECT = "/detect"  # where the clients of vLLM's example detector ask
KEYS = "/v1/watermark/keys"
REPORT = "/v1/watermark/report"  # this and the next serve the page only
SUMMARY = "/v1/watermark/summary"
PUBLIC_KEYS = "/.well-known/jwks.json"
