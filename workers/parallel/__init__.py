"""Calls, maps, handles and channels. Built on `workers.context` alone, so they work in any process."""
