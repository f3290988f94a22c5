"""Darknet's file formats and what they mean. Nothing here needs PyTorch."""
