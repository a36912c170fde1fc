"""Waiting for a call: on asyncio, on trio or in a thread, and through Ctrl-C."""
