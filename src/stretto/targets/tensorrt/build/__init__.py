"""Turns a layer graph into a plan, in a process of its own."""
