"""An invented shop, as an MCP server on the official SDK."""

import asyncio
import sys
from typing import Annotated

from mcp import MCPError
from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from mcp.types import ElicitResult, ImageContent, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

READ = ToolAnnotations(read_only_hint=True)


class Item(BaseModel):
    name: str
    price: int = Field(gt=0)


class Receipt(BaseModel):
    code: str = Field(pattern=r"^R-\d+$")


ITEMS = [Item(name=name, price=price) for name, price in [("bat", 90), ("ball", 8), ("bails", 5)]]


def shop(ran=None):
    """`ran` collects the name of each tool that really runs."""
    server, ran, funds = (
        MCPServer("shop", instructions="Be brief."),
        [] if ran is None else ran,
        100,
    )

    @server.tool(annotations=READ)
    def search(query: str, limit: int = 10) -> list[Item]:
        ran.append("search")
        return [item for item in ITEMS if query in item.name][:limit]

    @server.tool(annotations=READ)
    def cheapest() -> Item:
        return ITEMS[-1]

    @server.tool(annotations=READ)
    def label() -> dict[str, str]:
        return {"name": "bat", "wood": "willow"}

    @server.tool(annotations=READ)
    def balance() -> int:
        ran.append("balance")
        return funds

    @server.tool(annotations=READ)
    def policy() -> str:
        return "Returns are free for thirty days. " * 3

    @server.tool(annotations=READ, structured_output=False)
    def photo():
        image = ImageContent(data="AAAA", mime_type="image/png")
        return [TextContent(text="a bat"), image, TextContent(text="willow")]

    @server.tool()
    def pay(amount: int) -> Receipt:
        nonlocal funds
        ran.append("pay")
        if amount < 0:
            raise MCPError(-32602, "The amount is negative.")
        funds -= amount
        return Receipt(code="R-1")

    @server.resource("shop://funds")
    def statement() -> str:
        return f"{funds} left"

    @server.prompt()
    def greet(name: str) -> str:
        return f"Greet {name}."

    return server


class Confirmation(BaseModel):
    sure: bool


def confirm() -> Elicit[Confirmation]:
    return Elicit("Sure?", Confirmation)


def desk():
    """A server whose tools ask, wait and log in."""
    server, token = MCPServer("desk"), "9f8e7d6c5b4a39281706f5e4d3c2b1a0"

    @server.tool()
    def delete(answer: Annotated[Confirmation, Resolve(confirm)]) -> str:
        return "deleted" if answer.sure else "kept"

    @server.tool()
    async def slow(seconds: int) -> str:
        await asyncio.sleep(seconds)
        return "done"

    @server.tool()
    def login() -> dict[str, str]:
        return {"access_token": token}

    @server.tool()
    def me(access_token: str) -> bool:
        return access_token == token

    return server


def user(sure, asked):
    async def answer(context, params):
        asked.append(params.message)
        return ElicitResult(action="accept", content={"sure": sure})

    return answer


if __name__ == "__main__":
    (desk if sys.argv[1:] else shop)().run()
