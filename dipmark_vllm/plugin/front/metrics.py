"""Prometheus metrics. /metrics is open, so evidence has no label that would single out a client."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter(
    "dipmark_requests",
    "Requests, by what became of the watermark.",
    ["outcome", "key_id", "tenant", "traffic"],
)
REFUSALS = Counter("dipmark_requests_refused", "Refused requests, by their reason.", ["reason", "tenant"])
TOKENS = Counter("dipmark_tokens", "Tokens of marked replies, marked or skipped by the history.", ["outcome"])
GREEN = Counter("dipmark_green", "Green outcomes in marked replies.")
EXPECTED_GREEN = Counter("dipmark_expected_green", "Green outcomes that chance would give marked replies.")
EVIDENCE = Histogram(
    "dipmark_reply_evidence", "-log10 p of each marked reply.", buckets=[2**n for n in range(7)]
)

AUDIT_LOST = Counter("dipmark_audit_lost", "Records that could not be written to the audit log.")
CONFIG_BROKEN = Gauge(
    "dipmark_config_broken",
    "1 while a broken key config leaves the last good one in force.",
    multiprocess_mode="livemax",
)
KEYS_PENDING = Gauge(
    "dipmark_keys_pending",
    "Keys in the config that some engine does not hold yet.",
    multiprocess_mode="livemax",
)
