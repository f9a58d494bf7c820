"""Overloads a small server with good, malformed and abandoned requests, and checks answers and memory."""
