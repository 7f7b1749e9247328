"""The ATen graph that front ends make, passes rewrite and targets read, and the sizes in it."""
