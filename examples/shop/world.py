"""All that it takes to put the app in a world: its settings, made before it is imported."""

import os
from importlib import import_module
from pathlib import Path

from sandbox.worlds import DirectoryWorld, PostgresWorld, Worlds

ROOT = Path(__file__).parents[2]
NOW = "2026-05-01T09:00Z"

world = Worlds(
    db=PostgresWorld(ROOT / "seeds/shop.sql", os.environ.get("SHOP_SERVER_URL")),
    files=DirectoryWorld(ROOT / "seeds/invoices"),
)
os.environ["DATABASE_URL"] = world.db.url
os.environ["INVOICE_FOLDER"] = str(world.files.path)
app = import_module("examples.shop.app")
