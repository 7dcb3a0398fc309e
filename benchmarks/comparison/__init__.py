"""The parts of `features.py`. Each timed side is a process that imports only what it needs."""
