# Exported from notebooks/scaling/09_controls.md; last synced as 957f5b8f5ee5.
"""A bad adapter is the client's mistake, which vLLM's server would report as its own."""

import json

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOADING = ("/v1/load_lora_adapter", "/adapters")


class BadAdapterIs400:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").endswith(LOADING):
            return await self.app(scope, receive, send)
        messages: list[Message] = []

        async def hold(message: Message) -> None:
            messages.append(message)

        await self.app(scope, receive, hold)
        body = b"".join(message.get("body", b"") for message in messages)
        if messages and messages[0]["status"] == 500 and b" cannot be used: " in body:
            reason = json.loads(body)["error"]["message"]
            error = {
                "message": reason,
                "type": "BadRequestError",
                "param": "lora_path",
                "code": 400,
            }
            return await JSONResponse({"error": error}, 400)(scope, receive, send)
        for message in messages:
            await send(message)
