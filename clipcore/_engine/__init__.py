"""What all rules share: one step, the policy for NaN and inf, layouts, state and its saved form."""
