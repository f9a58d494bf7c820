"""Guides, which track one sequence through its constraint: masks, jump-forward, checks and early endings."""
