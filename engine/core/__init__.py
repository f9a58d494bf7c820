"""The scheduler, its sequences, and the step that advances them."""
