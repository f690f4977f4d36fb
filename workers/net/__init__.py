"""Asyncio links between driver and supervisors: listening, dialling, TLS and addresses."""
