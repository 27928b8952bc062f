"""The right answers, worked out from the database's documents without the tools.

Every trial asks again, so the ones that scan a collection are cached.
"""

from collections import Counter
from functools import cache
from typing import Any

from examples.league.tools import COLLECTIONS, Row
from examples.league.world import make_world


@cache
def _league() -> dict[str, list[Row]]:
    """Every document. Each innings and spell also gets its `player` and `season`."""
    with make_world() as world:
        league = {name: list(world.db[name].find()) for name in COLLECTIONS}
    players = {player["_id"]: player["name"] for player in league["players"]}
    seasons = {match["_id"]: match["season"] for match in league["matches"]}
    for card in league["batting"] + league["bowling"]:
        card.update(player=players[card["player_id"]], season=seasons[card["match_id"]])
    return league


@cache
def rows(collection: str, **equal: Any) -> list[Row]:
    """The documents that have these values."""
    return [row for row in _league()[collection] if equal.items() <= row.items()]


def count(collection: str, **equal: Any) -> int:
    return len(rows(collection, **equal))


@cache
def total(collection: str, field: str, **equal: Any) -> int:
    return sum(row[field] for row in rows(collection, **equal))


@cache
def leader(collection: str, field: str, by: str = "player", **equal: Any) -> Any:
    """Who or what has the highest total of `field`."""
    totals = Counter[Any]()
    for row in rows(collection, **equal):
        totals[row[by]] += row[field]
    return totals.most_common(1)[0][0]


@cache
def best_innings(**equal: Any) -> Row:
    return max(rows("batting", **equal), key=lambda innings: innings["runs"])


@cache
def best_spell() -> Row:
    return max(rows("bowling"), key=lambda spell: (spell["wickets"], -spell["runs"]))


def record_holder() -> str:
    return str(best_innings()["player"])


def scores_of_at_least(runs: int, player: str) -> int:
    return sum(innings["runs"] >= runs for innings in rows("batting", player=player))


def ducks() -> int:
    return count("batting", runs=0) - count("batting", runs=0, out="not out")


def average(player: str) -> float:
    outs = sum(innings["out"] != "not out" for innings in rows("batting", player=player))
    return round(total("batting", "runs", player=player) / outs, 2)


def economy(player: str) -> float:
    runs, balls = (total("bowling", field, player=player) for field in ("runs", "balls"))
    return round(6 * runs / balls, 2)


def team(**equal: Any) -> Row:
    [found] = rows("teams", **equal)
    return found


def team_of(player: str) -> str:
    return str(team(_id=rows("players", name=player)[0]["team_id"])["name"])


def wins(winner: str, loser: str) -> int:
    won = rows("matches", winner_id=team(name=winner)["_id"])
    return sum(team(name=loser)["_id"] in (match["home_id"], match["away_id"]) for match in won)


@cache
def champions(season: int) -> str:
    def record(team: Row) -> tuple[int, int]:
        home = total("matches", "home_runs", season=season, home_id=team["_id"])
        away = total("matches", "away_runs", season=season, away_id=team["_id"])
        return count("matches", season=season, winner_id=team["_id"]), home + away

    return str(max(rows("teams"), key=record)["name"])
