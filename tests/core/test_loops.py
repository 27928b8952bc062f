"""An async tool is run again on the loop that its pooled connection belongs to."""

import asyncio
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.worlds import ObjectWorld


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


@pytest.fixture(scope="module")
def address():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def make_tools(world, reader, writer, *, swallows=False):
    async def add(item: str):
        try:
            writer.write(f"{item}\n".encode())
            world.state.append((await reader.readline()).decode().strip())
        except RuntimeError as error:
            if swallows:
                return f"Error: {error}"
            raise
        return len(world.state)

    def items():
        return list(world.state)

    return {"add": add, "items": items}


def run(cassette, address, mode, agent, runner=asyncio.run, **options):
    async def test():
        reader, writer = await asyncio.open_connection(*address)
        try:
            with Sandbox(cassette, mode=mode, world=(world := ObjectWorld(list))) as box:
                tools = make_tools(world, reader, writer, **options)
                return await agent(box, box.wrap(tools, repeatable="add"))
        finally:
            writer.close()

    return runner(test())


def adding(*items):
    async def agent(box, tools):
        return [await tools["add"](item) for item in items]

    return agent


def test_a_refresh_under_a_plain_with_takes_the_other_paths_on_the_tests_loop(cassette, address):
    for path in "ab", "cd":
        run(cassette, address, "extend", adding(*path))
    before = cassette.read_text()
    run(cassette, address, "refresh", adding("a"))
    assert cassette.read_text() == before


@pytest.mark.parametrize("way", ["on the loop", "on a thread", "catch_up"])
def test_sync_code_catches_up_on_an_async_write(way, cassette, address):
    async def agent(box, tools):
        await adding("a", "b")(box, tools)
        others = asyncio.gather(*(asyncio.sleep(0, n) for n in range(3)))
        if way == "on a thread":
            found = await asyncio.to_thread(tools["items"])
        else:
            found = tools["items"]() if way == "on the loop" else box.catch_up().state
        return list(found), await others

    run(cassette, address, "record", adding("a", "b"))
    assert run(cassette, address, "extend", agent) == (["a", "b"], [0, 1, 2])


@pytest.mark.parametrize("swallows", [False, True])
def test_an_error_about_the_wrong_loop_is_never_stored(swallows, cassette, address):
    async def agent(box, tools):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, tools["add"]("a")).result()

    with pytest.raises(SandboxError, match="belongs to another event loop"):
        run(cassette, address, "extend", agent, swallows=swallows)
    assert not cassette.exists()


def test_a_refresh_by_the_fixture_uses_the_tests_loop(pytester, address):
    pytest.importorskip("anyio")
    pytester.makepyfile(
        f"""
        import asyncio, os, pytest
        from sandbox.worlds import ObjectWorld
        from {__name__} import make_tools

        @pytest.fixture
        def sandbox_options():
            return {{"world": ObjectWorld(list)}}

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.fixture
        async def pool():
            reader, writer = await asyncio.open_connection(*{address})
            yield reader, writer
            writer.close()

        @pytest.mark.anyio
        async def test_it(tool_sandbox, pool):
            tools = tool_sandbox.wrap(make_tools(tool_sandbox.world, *pool), repeatable="add")
            assert await tools["add"](os.environ["ITEM"]) == 1
        """
    )
    for item, mode in ("a", "extend"), ("b", "extend"), ("a", "refresh"), ("b", "replay"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ITEM", item)
            result = pytester.runpytest("-p", "no:unraisableexception", f"--sandbox-mode={mode}")
        result.assert_outcomes(passed=1)
