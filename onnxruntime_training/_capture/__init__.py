"""Traces a module's forward, and works out when that trace stands for another call."""
