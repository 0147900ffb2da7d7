"""An HTTP application that can be told to misbehave. It runs as a program, whose argument is its port.

`PUT /fault/NAME` switches to that fault, and is answered with the number of calls received so far. Any other
request is a call. No request may have a body.
"""

import asyncio
import contextlib
import random
import sys

from .load import BODY
from .processes import HOST

SLOW_SECONDS = 0.2


def response(status: str, body: bytes) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


class Application:
    def __init__(self) -> None:
        self.fault = "none"
        self.calls = 0

    async def answer(self, request: bytes) -> bytes:
        """Returns the response, or no bytes at all while the application hangs."""
        if request.startswith(b"PUT /fault/"):
            self.fault = request.split()[1].decode().removeprefix("/fault/")
            return response("200 OK", str(self.calls).encode())
        self.calls += 1
        match self.fault:
            case "hung":
                return b""
            case "slow":
                await asyncio.sleep(SLOW_SECONDS)
            case "failing" if random.random() < 0.5:
                return response("500 Internal Server Error", b"")
            case "alternating" if self.calls % 2:
                return response("500 Internal Server Error", b"")
        return response("200 OK", BODY)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                writer.write(await self.answer(await reader.readuntil(b"\r\n\r\n")))


async def main(port: int) -> None:
    server = await asyncio.start_server(Application().serve, HOST, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
