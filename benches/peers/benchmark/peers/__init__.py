"""The workers of the Python libraries. Each runs as a process of its own."""
