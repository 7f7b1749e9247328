"""From an ATen graph to a program: passes, conversion, partitioning and the build."""
