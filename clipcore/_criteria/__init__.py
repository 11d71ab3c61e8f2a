"""Criteria, which turn a stream of norms into limits. They know no gradient, rule or framework."""
