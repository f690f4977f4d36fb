"""Counting where the time of each worker goes. It is always on, so it must cost little.

A link's `Meter` sees every answer, and answers already say how long the call took, so a call costs no further message.
It gathers 50 ms of them, then books them in the bounded `Accounts`. A supervisor's heartbeat is a sample of CPU time,
memory and the board. Only a map's client knows which items failed, so it tells the coordinator.
"""
