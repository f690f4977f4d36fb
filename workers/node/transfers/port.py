"""The holder's end: it listens once another host first wants something, and serves whoever brings a ticket."""

import contextlib
import socket
import threading
import time
from typing import Any

from workers.client.base import Client
from workers.net import tls, unix
from workers.net.link import tune
from workers.net.listening import listen_on, reachable_hosts
from workers.node.transfers import wire
from workers.node.transfers.content import Content
from workers.protocol import requests
from workers.protocol.handshake import cookie_name
from workers.protocol.parcel import Parcel
from workers.protocol.transfers import LARGE, Address, outline
from workers.threads import OWN_THREADS, in_background

_MAX_STRANGERS = 64
"""Connections that have yet to prove a ticket. Further ones wait."""


class Port:
    """Only helper threads use it, so it may have locks."""

    def __init__(self) -> None:
        self._offered: dict[bytes, tuple[str, Content]] = {}
        self._addresses: dict[bool, list[Address]] = {}
        self._opening, self._strangers = threading.Lock(), threading.Semaphore(_MAX_STRANGERS)

    def answer(self, client: Client, request: requests.Request) -> Any:
        match request:
            case requests.OfferShared(key, terms):
                content = client.copies[key].content if key in client.copies else None
                return (content and self._offer(content, *terms),)
            case requests.OfferKept(key, terms):
                payload = client.answer(requests.Give(key))
                is_large = isinstance(payload, Parcel) and len(payload) >= LARGE
                if is_large and (addresses := self._offer(Content(payload.parts), *terms)):
                    return addresses, *outline(payload)
                return None, (), payload
            case requests.EndOffer(ticket):
                self._offered.pop(cookie_name(ticket), None)
        return None

    def _offer(self, content: Content, ticket: str, credentials: Any, same_host: bool) -> list[Address] | None:
        try:
            with self._opening:
                if same_host not in self._addresses:
                    self._addresses[same_host] = self._listen(tls.Credentials(*credentials), same_host)
        except (OSError, RuntimeError):  # no socket or no thread: the value can still go through the coordinator
            return None
        self._offered[cookie_name(ticket)] = ticket, content
        return self._addresses[same_host]

    def _listen(self, credentials: tls.Credentials, same_host: bool) -> list[Address]:
        server, listener = tls.make_server(credentials), unix.listen() if same_host else listen_on("")
        listener.setblocking(True)
        threading.Thread(target=self._accept, args=(listener, server), name=f"{OWN_THREADS}port", daemon=True).start()
        name = listener.getsockname()
        return [name] if same_host else [(host, name[1]) for host in reachable_hosts()]

    def _accept(self, listener: socket.socket, server: tls.Server) -> None:
        while self._strangers.acquire():
            try:
                in_background(self._serve, listener.accept()[0], server)
            except OSError:  # as when there is no descriptor to spare
                self._strangers.release()
                time.sleep(0.1)

    def _serve(self, sock: socket.socket, server: tls.Server) -> None:
        with sock, contextlib.suppress(*wire.FAILURES):  # the reader reports it
            try:
                tune(sock)
                link, name = wire.admit(sock, server, lambda name: self._offered.get(name, (None,))[0])
            finally:
                self._strangers.release()
            with link:
                if (offer := self._offered.get(name)) is not None:
                    wire.send(link, offer[1])


port = Port()
