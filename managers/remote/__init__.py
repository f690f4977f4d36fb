"""Machines behind SSH.

Each has one login with one session, in which runs a relay (`relay/`). Commands and workers' connections all travel
on that session's standard input and output, so the driver opens no port and sshd need forward nothing.
"""
