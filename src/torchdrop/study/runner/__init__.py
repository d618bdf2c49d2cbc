"""Does training runs in worker processes, on this machine or on Ray."""
