import asyncio

import pytest

from sandbox import CassetteMiss, Sandbox
from tests.adapters.loops.llama_index import converse, make, run

# isort: split
from llama_index.core.workflow import Context


async def note(ctx: Context, text: str) -> str:
    """Keep a note."""
    user = (await ctx.store.get("state"))["user"]
    async with ctx.store.edit_state() as store:
        store["state"]["notes"].append(text)
    return f"noted for {user}"


def test_the_store_is_matched_and_replayed(cassette):
    def ask(mode, **state):
        with Sandbox(cassette, mode=mode) as box:
            calls = [("note", {"text": "a"}), ("note", {"text": "b"})]
            seen, state = asyncio.run(
                converse(box.wrap([make(note)]), calls, state | {"notes": []})
            )
        return seen.texts, state

    texts, state = ["noted for ann"] * 2, {"user": "ann", "notes": ["a", "b"]}
    assert ask("record", user="ann") == (texts, state)
    assert ask("replay", user="ann") == (texts, state)
    with pytest.raises(CassetteMiss, match=r"ctx\.store\.state"):
        ask("replay", user="bob")


def test_an_entry_that_is_not_read_may_differ(cassette):
    async def whoami(ctx: Context) -> str:
        """Name the user."""
        return (await ctx.store.get("state"))["user"]

    def ask(mode, **state):
        with Sandbox(cassette, mode=mode) as box:
            return asyncio.run(converse(box.wrap([make(whoami)]), [("whoami", {})], state))[0].texts

    assert ask("record", user="ann") == ask("replay", user="ann", unread=1) == ["ann"]
    with pytest.raises(CassetteMiss, match=r"ctx\.store\.state\.user"):
        ask("replay", user="bob")


def test_of_the_partial_parameters_a_user_is_matched_and_a_client_is_not(cassette):
    def whoami(user: str, db: object) -> str:
        """Name the user."""
        return user

    def ask(mode, **fixed):
        with Sandbox(cassette, mode=mode) as box:
            return run(box.wrap([make(whoami, partial_params=fixed)]), [("whoami", {})]).texts

    assert ask("record", user="ann", db=object()) == ask("replay", user="ann", db=None) == ["ann"]
    with pytest.raises(CassetteMiss, match="user"):
        ask("replay", user="bob", db=None)
