"""Evidence for the guarantee: the per-example oracle, verify, leakage audits and the report."""
