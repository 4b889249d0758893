"""Makes `--api-key` guard every route that does work, for every client's way of sending it."""

from collections.abc import Awaitable
from typing import Any

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from vllm import envs

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.patching import Method, PatchSet

_MIDDLEWARE = "vllm.entrypoints.serve.middleware.authenticate.AuthenticationMiddleware"
# What probes and scrapers read. Any other route is guarded, so a new one of vLLM's is too.
_OPEN_ROUTES = frozenset(("/health", "/ping", "/load", "/metrics", "/version"))

ROUTE_PATCHES = PatchSet(
    "vLLM asks for the key only under a few prefixes, so /rerank, /score, /pooling and "
    "/invocations run the model for anyone."
)


@ROUTE_PATCHES.wraps(f"{_MIDDLEWARE}.__call__")
def _guard(original: Method, self: Any, scope: Any, receive: Any, send: Any) -> Awaitable[None]:
    # A browser sends no key with its preflight.
    is_request = scope["type"] != "lifespan" and scope.get("method") != "OPTIONS"
    guarded = is_request and get_route_path(scope).rstrip("/") not in _OPEN_ROUTES
    if guarded and not self.verify_token(Headers(scope=scope)):
        return JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
    return original(self, scope, receive, send)


@ROUTE_PATCHES.wraps("vllm.entrypoints.cli.serve.ServeSubcommand.validate")
def _refuse_a_key_for_grpc(original: Method, self: Any, args: Any) -> None:
    if args.grpc and (args.api_key or envs.VLLM_API_KEY):
        raise RefusalError("vLLM's gRPC server checks no API key. Leave out --grpc, or the key.")
    original(self, args)


HEADER_PATCHES = PatchSet("vLLM serves Anthropic's API, but not the header of its key.")


@HEADER_PATCHES.wraps(f"{_MIDDLEWARE}.verify_token")
def _verify_key(original: Method, self: Any, headers: Headers) -> bool:
    as_bearer = Headers({"Authorization": f"Bearer {headers.get('x-api-key', '')}"})
    return original(self, headers) or original(self, as_bearer)
