"""Write seeds/league: four seasons of an invented cricket league. No team or player is real.

python -m examples.league.generate
"""

import json
from collections import defaultdict
from datetime import date, timedelta
from itertools import permutations
from pathlib import Path
from random import Random
from typing import Any

from examples.league.world import SEASONS, SEED

# Each squad is in batting order, and its last four bowl.
TEAMS = {
    ("Alder Mill", "The Weir"): "A. Rao, T. Finch, M. Okoro, L. Varga, J. Pike, D. Sethi, "
    "H. Lowe, R. Khan, B. Marsh, E. Novak, C. Dunn",
    ("Brindle Heath", "Gorse Field"): "P. Ashby, N. Mehta, G. Tull, S. Rao, W. Oduya, F. Crane, "
    "I. Bose, K. Wray, O. Silva, V. Holt, Y. Amin",
    ("Copper Quay", "Harbour Green"): "D. Quill, R. Naidu, E. Stroud, A. Mbeki, C. Yates, M. Dar, "
    "L. Penn, Z. Khan, T. Ibarra, J. Roe, H. Gill",
    ("Dunlin Sands", "The Links"): "K. Verma, B. Thorne, O. Reyes, J. Hale, S. Iqbal, G. Moss, "
    "U. Patel, F. Lund, N. Achebe, W. Kerr, P. Joshi",
    ("Elm Hollow", "Orchard Road"): "V. Kapoor, C. Birch, H. Tanaka, R. Doyle, I. Malik, T. Snow, "
    "A. Weller, M. Costa, D. Farrow, L. Singh, G. Eze",
    ("Fenny Mill", "Sluice Lane"): "J. Calder, S. Menon, W. Drake, E. Haddad, P. Lark, N. Ford, "
    "B. Osei, Y. Chopra, K. Bright, O. Nash, F. Zaman",
}
SQUAD, BOWLERS, BALLS = 11, 4, 240
DISMISSALS = ["caught"] * 5 + ["bowled"] * 3 + ["lbw"] * 2 + ["run out", "stumped"]

# The first player holds both records.
STAR, STAR_BEST, STAR_TOTAL = 1, 152, 2075

Document = dict[str, Any]


class Dice:
    """Draws from `random()` alone, the one method that Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed).random

    def between(self, low: int, high: int) -> int:
        return low + int(self._random() * (high - low + 1))

    def score(self, ceiling: int) -> int:
        """Mostly low, now and then near the ceiling."""
        return int(self._random() * self._random() * ceiling)

    def share_out(self, total: int, among: int) -> list[int]:
        shares = [0] * among
        for _ in range(total):
            shares[self.between(0, among - 1)] += 1
        return shares


def generate() -> dict[str, list[Document]]:
    """Each collection's documents. They refer to each other by id."""
    dice, league = Dice(2075), defaultdict[str, list[Document]](list)

    def add(collection: str, **fields: Any) -> Document:
        league[collection].append({"_id": len(league[collection]) + 1, **fields})
        return league[collection][-1]

    for (name, ground), squad in TEAMS.items():
        team = add("teams", name=name, ground=ground)["_id"]
        for place, player in enumerate(squad.split(", ")):
            role = "bowler" if place >= SQUAD - BOWLERS else "batter"
            bats = "left" if dice.between(1, 4) == 1 else "right"
            phone = f"07700 900{len(league['players']):03}"  # a range that is kept for fiction
            add("players", name=player, team_id=team, role=role, bats=bats, phone=phone)

    fixtures = list(permutations(range(1, len(TEAMS) + 1), 2))
    star_scores = _star_scores(dice, len(SEASONS) * 2 * (len(TEAMS) - 1))
    for season in SEASONS:
        for number, (home, away) in enumerate(sorted(fixtures, key=lambda _: dice.between(0, 999))):
            day = date(season, 4, 20) + timedelta(days=5 * number)
            match = add("matches", season=season, date=str(day), home_id=home, away_id=away)
            for side, batting, bowling in ("home", home, away), ("away", away, home):
                cards = _batting(dice, batting, star_scores)
                match[f"{side}_runs"] = sum(card["runs"] for card in cards)
                for card in cards:
                    add("batting", match_id=match["_id"], **card)
                for spell in _bowling(dice, bowling, cards):
                    add("bowling", match_id=match["_id"], **spell)
            lead = match["home_runs"] - match["away_runs"]
            match["winner_id"] = home if lead > 0 else away if lead < 0 else None
    return dict(league)


def _star_scores(dice: Dice, innings: int) -> list[int]:
    """Draw whole careers until one has the wanted total."""
    while True:
        scores = [dice.score(STAR_BEST) + dice.between(0, 24) for _ in range(innings)]
        scores[dice.between(0, innings - 1)] = STAR_BEST
        if sum(scores) == STAR_TOTAL and sorted(scores)[-2] < STAR_BEST:
            return scores


def _batting(dice: Dice, team: int, star_scores: list[int]) -> list[Document]:
    batters = dice.between(5, SQUAD)
    not_out = {batters - 1, dice.between(0, batters - 2) if batters < SQUAD else None}
    cards = []
    for place in range(batters):
        player = (team - 1) * SQUAD + place + 1
        runs = star_scores.pop() if player == STAR else dice.score(135 - 12 * place)
        out = "not out" if place in not_out else DISMISSALS[dice.between(0, len(DISMISSALS) - 1)]
        fours, sixes = dice.between(0, runs // 7), dice.between(0, runs // 20)
        cards.append(
            {"player_id": player, "runs": runs, "fours": fours, "sixes": sixes, "out": out}
        )
    return cards


def _bowling(dice: Dice, team: int, cards: list[Document]) -> list[Document]:
    """The spells that conceded those runs and took those wickets."""
    runs = dice.share_out(sum(card["runs"] for card in cards), BOWLERS)
    wickets = dice.share_out(sum(c["out"] not in ("not out", "run out") for c in cards), BOWLERS)
    first = team * SQUAD - BOWLERS + 1
    return [
        {"player_id": first + n, "balls": BALLS // BOWLERS, "runs": runs[n], "wickets": wickets[n]}
        for n in range(BOWLERS)
    ]


def write(folder: Path = SEED) -> None:
    """Write a JSON Lines file for each collection."""
    folder.mkdir(parents=True, exist_ok=True)
    for collection, documents in generate().items():
        lines = (json.dumps(document, separators=(",", ":")) + "\n" for document in documents)
        (folder / f"{collection}.jsonl").write_bytes("".join(lines).encode())


if __name__ == "__main__":
    write()
