"""`grt mcp`, through the official client."""

import asyncio
import os
import shutil
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

mcp = pytest.importorskip("mcp")

from grt.corpus.search import live, mcp_server  # noqa: E402


@pytest.fixture(autouse=True)
def sample_files(working_directory, write_files):
    write_files({"d/pets.md": "The dog barks.", "d/sub/food.html": "<p>Bake the bread.", "d/prod.env": "PASSWORD=dog"})
    write_files({"outside/private.md": "The dog knows the password."})


async def call_search(client, query, **arguments):
    """Call the tool until the index is ready, and return its result."""
    async with asyncio.timeout(120):
        while True:
            result = await client.call_tool("search", {"query": query, **arguments})
            assert not result.is_error, result.content
            if not result.structured_content["indexing"]:
                return result.structured_content


def get_names(result):
    return [Path(hit["path"]).name for hit in result["hits"]]


def test_client_searches_over_stdio(write_files):
    arguments = ["-m", "grt", "mcp", "d", "--cache", "../cache", "--device", "cpu"]

    async def run_client():
        parameters = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with mcp.Client(parameters) as client:
            (tool,) = (await client.list_tools()).tools
            assert (tool.name, tool.input_schema["required"]) == ("search", ["query"])
            result = await call_search(client, "a barking puppy")
            assert get_names(result) == ["pets.md", "food.html"]
            expected = {"path": str(Path("d/pets.md").resolve()), "location": "line 1", "text": "The dog barks."}
            assert result["hits"][0].items() >= expected.items()
            assert result["notes"] == ["skipped 1 file: 1 secret"]
            assert get_names(await call_search(client, "dog", count=1)) == ["pets.md"]
            assert get_names(await call_search(client, "dog", include=["*.html"])) == ["food.html"]
            assert get_names(await call_search(client, "dog", exclude="sub")) == ["pets.md"]
            outside_globs = ["../outside/*", str(Path("outside/*").resolve()), "prod.env"]
            assert get_names(await call_search(client, "dog", include=outside_globs)) == []
            write_files({"d/new.txt": "A zebra crossing."})
            Path("d/pets.md").unlink()
            assert get_names(await call_search(client, "zebra")) == ["new.txt", "food.html"]
            for invalid_arguments in ({"query": " "}, {"query": "dog", "count": 0}):
                assert (await client.call_tool("search", invalid_arguments)).is_error

    asyncio.run(run_client())


def test_call_returns_while_first_index_is_built(bag_encoder, monkeypatch):
    monkeypatch.setattr(mcp_server, "RESPONSE_TIMEOUT", 0.05)
    may_embed = threading.Event()
    encode_with_counts = bag_encoder.encode_with_counts
    bag_encoder.encode_with_counts = lambda *args, **kwargs: may_embed.wait(60) and encode_with_counts(*args, **kwargs)

    async def run_client(searcher):
        async with mcp.Client(mcp_server.create_server(searcher)) as client:
            result = (await client.call_tool("search", {"query": "dog"})).structured_content
            may_embed.set()
            assert result["indexing"] and not result["hits"] and "Repeat this call" in result["notes"][0]
            assert get_names(await call_search(client, "dog"))[0] == "pets.md"

    with closing(live.LiveSearcher(lambda: bag_encoder, ["d"])) as searcher:
        asyncio.run(run_client(searcher))


def wait_for_texts(searcher, expected):
    deadline = time.monotonic() + 30
    while (actual := {match.text for match in searcher.submit_search("dog", 9).result().matches}) != expected:
        assert time.monotonic() < deadline, actual
        time.sleep(0.02)


def test_large_directory_is_watched_instead_of_listed(bag_encoder, write_files, monkeypatch):
    monkeypatch.setattr(live, "MAX_RESCANNED_ENTRIES", 0)
    with closing(live.LiveSearcher(lambda: bag_encoder, ["d"])) as searcher:
        wait_for_texts(searcher, {"The dog barks.", "Bake the bread."})
        if sys.platform == "linux":  # other systems may deliver events from before the watch
            with monkeypatch.context() as patch:
                patch.setattr("grt.corpus.search.sources.walk_directory", None)
                wait_for_texts(searcher, {"The dog barks.", "Bake the bread."})
        for text in ("created", "edited"):
            write_files({"d/sub/new/a.txt": text})
            wait_for_texts(searcher, {"The dog barks.", "Bake the bread.", text})
        shutil.rmtree("d/sub")
        wait_for_texts(searcher, {"The dog barks."})
        Path("d/pets.md").unlink()
        wait_for_texts(searcher, set())


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_links_do_not_lead_outside_the_paths(bag_encoder, write_files):
    write_files({"named.md": "named", "second/a.md": "second"})
    Path("d/link").symlink_to("../outside")
    with closing(live.LiveSearcher(lambda: bag_encoder, ["d", "named.md", "second"])) as searcher:
        wait_for_texts(searcher, {"The dog barks.", "Bake the bread.", "named", "second"})
        Path("named.md").unlink()
        Path("named.md").symlink_to("outside/private.md")
        shutil.rmtree("second")
        Path("second").symlink_to("outside")
        wait_for_texts(searcher, {"The dog barks.", "Bake the bread."})
