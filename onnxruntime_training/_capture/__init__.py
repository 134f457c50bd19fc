"""Traces a module's forward, and decides whether that trace is valid for a later call."""
