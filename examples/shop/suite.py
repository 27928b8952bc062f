"""All the glue between the app and the sandbox: sandbox run examples/shop/suite.py --trials 5"""

import os
from pathlib import Path

from alembic import command, config

from examples.shop import cases, payments, scripted
from sandbox.suite import Reply, Suite
from sandbox.worlds import PostgresWorld, RedisWorld, ServiceWorld, Worlds

HERE = Path(__file__).parent
world = Worlds(
    db=PostgresWorld(lambda url: command.upgrade(config.Config(HERE / "alembic.ini"), "head")),
    carts=RedisWorld({"cart:2": {"grinder": 1}}),
    payments=ServiceWorld(payments.URL, reset=payments.reset, state=lambda: payments.ledger),
)
os.environ.update(DATABASE_URL=world.db.url, REDIS_URL=world.carts.url, PAYMENTS_URL=payments.URL)

from examples.shop import agent, app  # noqa: E402 - it reads its settings on import


async def run(case, box):
    box.patch(agent.desk)
    user, model = scripted.customer(case.input), scripted.model((case.id, box.trial))
    result = await agent.chat(case.input["customer"], user, model)
    return Reply(result.final_output, messages=result.to_input_list())


options = {"cassettes": HERE.parents[1] / "cassettes/shop", "now": "2026-05-01T09:00Z"}
suite = Suite("shop", run, cases.CASES, world=world, lifespan=app.lifespan, **options)
