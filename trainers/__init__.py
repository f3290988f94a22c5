"""Trains one configuration and reports on it. Every module here is private to yolosweep."""
