"""/v1/systemone: questions about one state, each answered with a distribution over its options."""
