"""What the machine allows: threads, memory, and a terminal for progress."""
