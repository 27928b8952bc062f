"""The league's tools: fifteen that each answer one kind of question, and a query for the rest."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

Row = dict[str, Any]
Tools = dict[str, Callable[..., Any]]

# For `box.wrap(..., labels=LABELS)`. The later entry wins.
LABELS = {"*": {"tier": "domain"}, "query": {"tier": "fallback"}}

COLLECTIONS = ("teams", "players", "matches", "batting", "bowling")
READ_STAGES = ("$match", "$group", "$sort", "$limit", "$skip", "$project", "$count", "$unwind")
RUNS_CODE = ("$where", "$function", "$accumulator")
MAX_ROWS = 100


def make_tools(db: Any) -> Tools:
    """The tools by name. None of them writes, and `db` is not touched until one is called."""
    league = League(db)
    return {name: getattr(league, name) for name in vars(League) if not name.startswith("_")}


class League:
    """Each public method is a tool. An unknown name finds nothing, as a search would."""

    def __init__(self, db: Any) -> None:
        self._db = db

    def list_teams(self) -> list[Row]:
        """Every team and its home ground."""
        return list(self._db.teams.find({}, {"_id": 0}).sort("name"))

    def team_squad(self, team: str) -> list[Row]:
        """A team's players, in batting order."""
        found = self._db.players.find({"team_id": self._id("teams", team)}).sort("_id")
        return [{"player": player["name"], "role": player["role"]} for player in found]

    def find_players(self, name: str) -> list[Row]:
        """The players whose name contains `name`, in any case."""
        teams = self._names("teams")
        return [
            {"player": player["name"], "team": teams[player["team_id"]]}
            for player in self._db.players.find().sort("name")
            if name.casefold() in player["name"].casefold()
        ]

    def player_profile(self, player: str) -> Row:
        """A player's team, role and batting hand."""
        found = self._db.players.find_one({"name": player})
        if found is None:
            return {}
        team = self._names("teams")[found["team_id"]]
        return {"player": player, "team": team, "role": found["role"], "bats": found["bats"]}

    def highest_score(self, season: int | None = None) -> Row:
        """The best innings of a season, or of all time."""
        best = self._db.batting.find(self._in(season)).sort([("runs", -1), ("_id", 1)]).limit(1)
        return next(iter(self._spelled_out(best)), {})

    def best_bowling(self, season: int | None = None) -> Row:
        """The spell with the most wickets, and then the fewest runs, of a season or of all time."""
        order = [("wickets", -1), ("runs", 1), ("_id", 1)]
        best = self._db.bowling.find(self._in(season)).sort(order).limit(1)
        return next(iter(self._spelled_out(best)), {})

    def career_runs(self, player: str) -> Row:
        """A player's career batting totals."""
        cards = self._cards("batting", player)
        if cards is None:
            return {}
        return {
            "player": player,
            "innings": len(cards),
            "not_outs": sum(card["out"] == "not out" for card in cards),
            "runs": sum(card["runs"] for card in cards),
            "best": max((card["runs"] for card in cards), default=0),
        }

    def career_wickets(self, player: str) -> Row:
        """A player's career bowling totals."""
        cards = self._cards("bowling", player)
        if cards is None:
            return {}
        totals = {key: sum(card[key] for card in cards) for key in ("balls", "runs", "wickets")}
        return {"player": player, **totals}

    def top_run_scorers(self, season: int | None = None, limit: int = 5) -> list[Row]:
        """The players with the most runs in a season, or in all."""
        return self._leaders("batting", "runs", season, limit)

    def top_wicket_takers(self, season: int | None = None, limit: int = 5) -> list[Row]:
        """The players with the most wickets in a season, or in all."""
        return self._leaders("bowling", "wickets", season, limit)

    def batting_innings(self, player: str, season: int | None = None) -> list[Row]:
        """A player's innings in a season, or all of them, oldest first."""
        wanted = {"player_id": self._id("players", player), **self._in(season)}
        return self._spelled_out(self._db.batting.find(wanted).sort("_id"))

    def standings(self, season: int) -> list[Row]:
        """A season's table, ordered by wins and then by runs scored."""
        won, runs = Counter[int](), Counter[int]()
        for match in self._db.matches.find({"season": season}):
            won[match["winner_id"]] += 1
            runs.update(
                {match["home_id"]: match["home_runs"], match["away_id"]: match["away_runs"]}
            )
        teams = self._names("teams")
        order = sorted(runs, key=lambda team: (-won[team], -runs[team], team))
        return [{"team": teams[team], "won": won[team], "runs": runs[team]} for team in order]

    def team_results(self, team: str, season: int) -> list[Row]:
        """A team's matches in a season."""
        team_id = self._id("teams", team)
        return self._results(
            {"season": season, "$or": [{"home_id": team_id}, {"away_id": team_id}]}
        )

    def head_to_head(self, team: str, opponent: str) -> list[Row]:
        """Every match between two teams, at either ground."""
        pair = {"$in": [self._id("teams", team), self._id("teams", opponent)]}
        return self._results({"home_id": pair, "away_id": pair})

    def scorecard(self, match_id: int) -> Row:
        """Every innings and spell of one match."""
        return {
            part: self._spelled_out(self._db[part].find({"match_id": match_id}).sort("_id"))
            for part in ("batting", "bowling")
        }

    def query(
        self, collection: str, filter: Row | None = None, pipeline: list[Row] | None = None
    ) -> list[Row]:
        """Find by `filter`, then aggregate by `pipeline`, when no other tool fits. Read-only."""
        stages = [{"$match": filter or {}}, *(pipeline or [])]
        _require_read_only(collection, stages)
        return list(self._db[collection].aggregate([*stages, {"$limit": MAX_ROWS}]))

    def _id(self, collection: str, name: str) -> int | None:
        return (self._db[collection].find_one({"name": name}) or {}).get("_id")

    def _names(self, collection: str) -> dict[int, str]:
        return {document["_id"]: document["name"] for document in self._db[collection].find()}

    def _in(self, season: int | None) -> Row:
        if season is None:
            return {}
        return {"match_id": {"$in": self._db.matches.distinct("_id", {"season": season})}}

    def _cards(self, collection: str, player: str) -> list[Row] | None:
        player_id = self._id("players", player)
        return (
            None if player_id is None else list(self._db[collection].find({"player_id": player_id}))
        )

    def _leaders(self, collection: str, key: str, season: int | None, limit: int) -> list[Row]:
        totals = self._db[collection].aggregate(
            [
                {"$match": self._in(season)},
                {"$group": {"_id": "$player_id", key: {"$sum": f"${key}"}}},
                {"$sort": {key: -1, "_id": 1}},
                {"$limit": limit},
            ]
        )
        players = self._names("players")
        return [{"player": players[total["_id"]], key: total[key]} for total in totals]

    def _results(self, wanted: Row) -> list[Row]:
        teams = self._names("teams")
        return [
            {
                "match_id": match["_id"],
                "date": match["date"],
                "home": teams[match["home_id"]],
                "away": teams[match["away_id"]],
                "winner": teams.get(match["winner_id"]),
            }
            for match in self._db.matches.find(wanted).sort("_id")
        ]

    def _spelled_out(self, cards: Any) -> list[Row]:
        """Innings or spells with names in place of ids."""
        players = self._names("players")
        matches = {result["match_id"]: result for result in self._results({})}
        rows = []
        for card in cards:
            figures = {key: value for key, value in card.items() if not key.endswith("_id")}
            rows.append(
                {"player": players[card["player_id"]], **figures, **matches[card["match_id"]]}
            )
        return rows


def _require_read_only(collection: str, stages: list[Row]) -> None:
    if collection not in COLLECTIONS:
        raise ValueError(f"There is no collection {collection!r}. Use one of {COLLECTIONS}.")
    # A list of what is allowed, so that a stage nobody thought of is refused too.
    refused = [name for stage in stages for name in stage if name not in READ_STAGES]
    refused += [name for name in _keys(stages) if name in RUNS_CODE]
    if refused:
        raise PermissionError(f"query only reads, so it refuses {refused[0]}.")


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _keys(item)
