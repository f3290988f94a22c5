"""From Darknet weights to files that other runtimes load, and the measurement of those."""
