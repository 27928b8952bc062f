"""An id that a world pins is no idempotency key: the host would answer with another run's reply."""

import pytest

from sandbox import Sandbox, worlds
from tests.http.clients import fetch
from tests.http.payments import Provider


@pytest.mark.parametrize("draw", ["world.uuid()", "hex(randomblob(16))", "gen_random_uuid()"])
def test_two_recordings_send_two_keys(draw, tmp_path, request):
    (seed := tmp_path / "seed.sql").write_text("CREATE TABLE refunds (id text);")
    if draw == "gen_random_uuid()":
        db = worlds.PostgresWorld(seed, request.getfixturevalue("postgres_url"))
    else:
        db = worlds.SqliteWorld(seed)
    provider, value = Provider(), "'{}'" if "world" in draw else draw

    def refund(amount):
        added = f"INSERT INTO refunds VALUES ({value.format(db.uuid())}) RETURNING id"
        [(key,)] = db.connection.execute(added).fetchall()
        db.connection.commit()
        fetch(f"{provider.url}/refunds", {"amount": amount}, {"Idempotency-Key": f"refund-{key}"})

    with worlds.Worlds(db=db) as world:
        for amount in 30, 5:
            cassette = tmp_path / f"{amount}.jsonl"
            with Sandbox(cassette, mode="record", world=world, now="2026-01-01") as box:
                box.wrap(refund, record_http="refund")(amount)
    provider.stop()
    assert [refund["amount"] for refund in provider.refunds] == [30, 5]
