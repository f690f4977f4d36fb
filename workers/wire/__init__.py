"""Bytes to messages and back: frames, envelopes, payloads and the handshake. No I/O."""
