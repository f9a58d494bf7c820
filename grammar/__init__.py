"""The grammar package: schema analysis, the constraint compiler and its cache, matchers and forced runs."""
