#!/usr/bin/env python3
"""Drives `nemogate agent mcp` with the official Python client, in both eras of the protocol.

Needs `pip install mcp`.
"""

import asyncio
import json
from importlib.metadata import version
from typing import Any, Literal

from mcp import Client, StdioServerParameters
from mcp.types import TextContent
from operator_side import NEMOGATE, Operator, operator


async def check(host: Operator, mode: Literal["auto", "legacy"]) -> None:
    file = f"{mode}.tar"
    (host.workspace / "dist" / file).write_text("a build")
    arguments = ["run", "--profile", host.profile("catalog"), "--", "nemogate", "agent", "mcp"]
    server = StdioServerParameters(command=NEMOGATE, args=arguments, env=host.env, cwd=host.workspace)
    async with Client(server, mode=mode) as client:

        async def text(tool: str, is_error: bool = False, **arguments: object) -> str:
            result = await client.call_tool(tool, arguments)
            assert result.is_error == is_error and isinstance(result.content[0], TextContent), result
            return str(result.content[0].text)

        async def call(tool: str, is_error: bool = False, **arguments: object) -> Any:
            return json.loads(await text(tool, is_error, **arguments))

        tools = [tool.name for tool in (await client.list_tools()).tools]
        assert tools == ["list", "explain", "simulate", "propose", "execute", "verify_receipt"], tools
        assert [action["name"] for action in await call("list")] == ["publish"]
        assert (await call("explain", action="publish"))["decision"] == "ask"
        assert (await call("simulate", True, action="publish", params={"file": "../x"}))["decision"] == "deny"

        proposal = await call("propose", action="publish", params={"file": file})
        held = asyncio.create_task(text("execute", id=proposal["id"]))
        assert (await call("execute", id=proposal["id"], no_wait=True))["decision"] == "ask"
        assert not (host.releases / file).exists()
        host.run("approve", proposal["id"])
        receipt = await held
        assert (host.releases / file).read_text() == "a build"
        assert (await call("verify_receipt", receipt=receipt))["valid"]
        assert not (await call("verify_receipt", True, receipt=receipt.replace("succeeded", "failed")))["valid"]
        print(f"ok: mcp {version('mcp')}, protocol {client.protocol_version}")


if __name__ == "__main__":
    with operator() as throwaway:
        asyncio.run(check(throwaway, "auto"))
        asyncio.run(check(throwaway, "legacy"))
