"""The ATen graph: what front ends make, passes rewrite and converters read."""
