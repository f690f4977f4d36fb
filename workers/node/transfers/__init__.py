"""Large values on their way from host to host, at the runners at both ends."""
