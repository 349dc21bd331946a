"""Access control. Loopback alone gives none: any local user or web page can reach it."""

import secrets
from dataclasses import dataclass
from threading import Event

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
# Gradio's pages need inline scripts and eval.
CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "same-origin",
}
# Gradio's `launch` requests this once, without the token. It returns only a boolean.
STARTUP_PATH = "/gradio_api/startup-events"


@dataclass
class AccessMiddleware:
    """ASGI middleware that serves the app under `/{token}/` only, and to its own origin only.

    The token is a path prefix and not a cookie, since a browser sends cookies to every port of
    a host, including those of other users.
    """

    app: ASGIApp
    token: str
    launched: Event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        handler = self.app
        if scope["type"] == "lifespan":
            pass
        elif not _is_same_origin(Headers(scope=scope), scope["path"]):
            handler = PlainTextResponse("The app answers only its own page, on this machine.", 403)
        elif self._has_token(scope["path"]):
            scope = {**scope, "root_path": f"/{self.token}"}
        elif self.launched.is_set() or scope["path"] != STARTUP_PATH:
            handler = PlainTextResponse("Open the whole address that `xrayfuse app` printed.", 401)
        await handler(scope, receive, send_with_headers)

    def _has_token(self, path: str) -> bool:
        prefix = path.removeprefix("/").partition("/")[0]
        return secrets.compare_digest(prefix.encode(), self.token.encode())


def _is_same_origin(headers: Headers, path: str) -> bool:
    host = headers.get("host", "")
    return (
        host.partition(":")[0] in (HOST, "localhost")
        and headers.get("origin") in (None, f"http://{host}")
        and "://" not in path  # Gradio would fetch such an address on request.
    )
