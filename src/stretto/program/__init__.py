"""A compiled model as plain data: its signature, its steps, its state and its report."""
