"""The operator's tools: certificates, status, offline inspection and rollback."""
