"""A TCP relay that handles TLS on behalf of grpcio, for either a server or a client."""

import asyncio
import threading


def spawn(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


class Relay:
    """A TCP relay on 127.0.0.1 that terminates or originates TLS.

    grpcio's own TLS is not enough for the tests: it does not expose the SNI, cannot work without
    ALPN, and cannot abort a connection.
    """

    _loop = None
    _loop_lock = threading.Lock()

    def __init__(self, target, serve_tls=None, dial_tls=None, server_name=None):
        with Relay._loop_lock:
            if Relay._loop is None:
                Relay._loop = asyncio.new_event_loop()
                Relay._loop.set_exception_handler(lambda *_: None)  # failed handshakes are expected
                spawn(Relay._loop.run_forever)
        self._target = target
        self._dial_tls = dial_tls
        self._server_name = server_name
        self._writers = set()
        self._server = asyncio.run_coroutine_threadsafe(
            asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=serve_tls), self._loop
        ).result()
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        async def pipe(source, sink):
            try:
                while data := await source.read(1 << 16):
                    sink.write(data)
                    await sink.drain()
            except OSError:
                pass
            finally:
                sink.close()

        try:
            target_reader, target_writer = await asyncio.open_connection(
                *self._target, ssl=self._dial_tls, server_hostname=self._server_name
            )
        except OSError:
            writer.close()
            return
        self._writers |= {writer, target_writer}
        await asyncio.gather(pipe(reader, target_writer), pipe(target_reader, writer))
        self._writers -= {writer, target_writer}

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in list(self._writers)])

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
