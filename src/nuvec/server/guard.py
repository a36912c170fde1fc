"""Who may call: with a key, whoever has it, and no web page whose origin is not listed.

Without a key, a page could also point a host name of its own at this machine, which makes the
server the page's own origin. So only names that no stranger controls are answered.
"""

import contextlib
import hmac
import ipaddress
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from nuvec.net.names import is_own
from nuvec.server import replies
from nuvec.server.queries import Refusal


class Guard:
    """ASGI middleware. `host` is what the server was told to listen on."""

    def __init__(self, app: Any, key: str | None, origins: Collection[str], host: str) -> None:
        self._app, self._key, self._origins, self._host = app, key, origins, host.lower()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        answer = self._app
        if refusal := self._refusal(Headers(scope=scope), scope["path"]):
            status, body = replies.error(refusal)
            answer = JSONResponse(
                body, status, {"www-authenticate": "Bearer"} if status == 401 else {}
            )
        await answer(scope, receive, send)

    def _refusal(self, headers: Any, path: str) -> Refusal | None:
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if origin is not None and not {origin, "*"} & set(self._origins):
            hint = f"pages from {origin!r} may not use this server. Allow them with --cors."
            return Refusal(hint, code="origin_not_allowed", status=403)
        if not self._key and not self._is_known(host):
            hint = f"this server is not called {host!r}. Use its address, or set NUVEC_API_KEY."
            return Refusal(hint, code="host_not_allowed", status=403)
        if self._key and path != "/health":
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_equal = hmac.compare_digest(token.strip().encode("latin-1"), self._key.encode())
            if not (is_equal and scheme.lower() == "bearer"):
                hint = "send the server's NUVEC_API_KEY in the header `Authorization: Bearer KEY`"
                return Refusal(hint, code="invalid_api_key", status=401)
        return None

    def _is_known(self, host: str) -> bool:
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            is_named = name.rstrip(".") in ("localhost", self._host) or is_own(name)
            return is_named or bool(ipaddress.ip_address(name))
        return False
