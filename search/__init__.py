"""Decides what to try and what won. The command line is the public interface; the modules are private."""
