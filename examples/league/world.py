"""Where the league's data and recordings are."""

from pathlib import Path

from sandbox.worlds import MongoWorld

ROOT = Path(__file__).resolve().parents[2]
SEED = ROOT / "seeds" / "league"
CASSETTES = ROOT / "cassettes" / "league"
SEASONS = range(2022, 2026)
NOW = "2026-05-01T09:00Z"


def make_world(uri: str | None = None) -> MongoWorld:
    """The league's database: embedded, or on the server at `uri`."""
    return MongoWorld(SEED, uri)
