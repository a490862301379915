"""What runs in vLLM's API process: tenants, the gate, receipts, live keys, metrics and the audit log."""
