"""A sequence's place in its constraint: masks, forced runs, value checks and closing."""
