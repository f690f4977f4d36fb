"""What crosses a link: frames, messages, requests and the handshake. No I/O.

A link has three lanes: *control* (to the supervisor), *calls* and *service* (to the runner). The supervisor passes the
last two on unread, piece by piece, so a large array neither piles up there nor blocks a heartbeat. The lanes keep no
order among each other, so a runner's request names the call that made it. Envelopes are msgpack. Payloads are
cloudpickle with out-of-band buffers, which follow their envelope as raw chunks.

Both ends write to a `session`, which counts bytes and keeps them until the other end acknowledges them. When the TCP
link under it breaks, they get another, and the session sends the rest. An end that leaves on purpose says so.
"""
