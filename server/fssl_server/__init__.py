"""The aggregation server. It never learns who is malicious."""
