"""A TLS relay in front of the real API server that can hold, trickle, swallow, garble and cut its answers."""

import asyncio
import contextlib
import ctypes
import socket
import ssl
import struct
import threading

SO_ATTACH_FILTER, BPF_RETURN = 26, 6


class ApiRelay:
    def __init__(self, plane):
        self._plane = plane
        self._serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        pair = plane.pki.server()
        self._serving.load_cert_chain(pair.cert, pair.key)
        self._upstream = ssl.create_default_context(cafile=plane.pki.ca)
        self._open, self._silenced = set(), set()
        self._replacement = None
        self.swallowed = None
        """A request that begins so reaches the server, and gets no answer."""
        self.holding = False
        self.has_held = False
        self.trickling = False
        self.requests = []
        self.connections = 0

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listening)), daemon=True)
        self._thread.start()
        assert listening.wait(60)
        self.url = f"https://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def watches(self):
        return [request for request in self.requests if "watch=true" in request]

    def is_idle(self):
        return not self._open

    def garble_once(self, old, new):
        assert len(old) == len(new), "the framing must survive"
        self._replacement = (old, new)

    def silence(self):
        """The connections that are open stay open, and deliver nothing more."""
        self._silenced |= self._open

    def vanish(self):
        """Like a host that has lost power: the open connections do not even acknowledge a packet."""
        self.silence()
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(drop_all))
        for client in list(self._open):
            client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def cut(self):
        for client in list(self._open):
            self._loop.call_soon_threadsafe(client.transport.abort)

    async def _serve(self, listening):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=self._serving)
        self.port = server.sockets[0].getsockname()[1]
        listening.set()
        await self._stop.wait()
        server.close()

    async def _relay(self, from_client, client):
        self._open.add(client)
        self.connections += 1
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._open.discard, client)
            cleanup.callback(client.transport.abort)
            from_api, api = await asyncio.open_connection("127.0.0.1", self._plane.port, ssl=self._upstream)
            cleanup.callback(api.transport.abort)
            cleanup.callback(asyncio.create_task(self._answer(from_api, client)).cancel)
            while data := await from_client.read(1 << 16):
                self.requests.append(data.partition(b"\r\n")[0].decode(errors="replace"))
                if self.swallowed and data.startswith(self.swallowed):
                    self._silenced.add(client)
                api.write(data)

    async def _answer(self, from_api, client):
        with contextlib.suppress(OSError):
            while data := await from_api.read(1 << 16):
                while self.holding:
                    self.has_held = True
                    await asyncio.sleep(0.01)
                if self._replacement and self._replacement[0] in data:
                    data, self._replacement = data.replace(*self._replacement, 1), None
                while self.trickling and data:
                    client.write(data[:1])
                    data = data[1:]
                    await asyncio.sleep(0.5)
                if client not in self._silenced:
                    client.write(data)
        if client not in self._silenced:
            client.close()
