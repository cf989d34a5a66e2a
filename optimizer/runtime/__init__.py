"""Running a graph: one service over any backend, in a child process."""
