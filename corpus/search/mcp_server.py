"""The Model Context Protocol server of `grt mcp`."""

import asyncio
from importlib.metadata import version
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

from ...shared_grt import replace_surrogates
from .live import LiveSearcher
from .searcher import Match
from .skipped import describe_failures, summarize_skipped

RESPONSE_TIMEOUT = 5.0  # seconds; clients commonly time out after 30 or 60
MAX_COUNT = 100
MAX_QUERY_LENGTH = 10_000

_GLOB_HELP = "Globs such as `*.md`, `*.{py,ts}` or `docs/**`, relative to a searched directory."


class SearchHit(BaseModel):
    score: float
    path: str = Field(description="The file's absolute path.")
    location: str = Field(description="The line, page, paragraph, slide, cell, or sheet and cell range.")
    text: str
    columns: dict[str, str] = Field({}, description="A table row's other cells.", exclude_if=lambda value: not value)


class SearchResult(BaseModel):
    hits: list[SearchHit]
    indexing: bool = Field(default=False, description="True if the index is not ready, so that nothing was searched.")
    notes: list[str] = Field(default=[], description="The progress of indexing, or the files that were skipped.")


def create_server(searcher: LiveSearcher) -> MCPServer:
    server = MCPServer("grt", version=version("grt-embedding"), log_level=None)
    description = (
        "Search local files by meaning and keywords: text, code, PDF, Word, PowerPoint, Excel, HTML and notebooks. "
        f"Returns the best passages with their locations. It covers: {', '.join(searcher.roots[:20])}"
    )
    annotations = ToolAnnotations(read_only_hint=True, open_world_hint=False)

    @server.tool(description=replace_surrogates(description), annotations=annotations)
    async def search(
        query: Annotated[str, Field(description="A question, keywords or an identifier.", max_length=MAX_QUERY_LENGTH)],
        count: Annotated[int, Field(description="How many passages to return.", ge=1, le=MAX_COUNT)] = 10,
        include: Annotated[list[str] | str | None, Field(description=f"Only matching files. {_GLOB_HELP}")] = None,
        exclude: Annotated[list[str] | str | None, Field(description=f"Omit matching files. {_GLOB_HELP}")] = None,
    ) -> SearchResult:
        future = asyncio.wrap_future(searcher.submit_search(query, count, include or (), exclude or ()))
        try:
            matches, skipped = await asyncio.wait_for(future, RESPONSE_TIMEOUT)
        except TimeoutError:
            note = f"Indexing is {searcher.indexed_fraction:.0%} done, and nothing was searched. Repeat this call."
            return SearchResult(hits=[], indexing=True, notes=[note])
        except (ValueError, OSError, ImportError) as error:
            raise ToolError(replace_surrogates(str(error))) from error
        notes = [*describe_failures(skipped), summarize_skipped(skipped)] if skipped else []
        return SearchResult(hits=list(map(_to_hit, matches)), notes=list(map(replace_surrogates, notes)))

    return server


def _to_hit(match: Match) -> SearchHit:
    path = replace_surrogates(str(match.path))
    score = round(match.score, 4)
    return SearchHit(score=score, path=path, location=match.location, text=match.text, columns=match.columns)
