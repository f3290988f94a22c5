"""Breaks a sweep on a real Ray cluster again and again, and judges from outside what that cost."""
