"""What crosses a link: frames, messages, requests and the handshake. No I/O."""
