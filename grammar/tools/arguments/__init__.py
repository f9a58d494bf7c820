"""The notations in which models write a call's arguments. Each is read as JSON."""
