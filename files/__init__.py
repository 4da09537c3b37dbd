"""Readers for users' tables, and crash-safe writers for outputs, caches and resumable work."""
