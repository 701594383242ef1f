"""From headers to a plan: layout, roles, policy, and the checks that come before any weight is read."""
