"""Row-level policies bind the app, as they do where it is deployed."""

import pytest

from sandbox import Sandbox, SandboxError
from tests.worlds.postgres import server

psycopg = pytest.importorskip("psycopg")
from sandbox.worlds import PostgresWorld  # noqa: E402

TABLE = """
CREATE TABLE notes (id serial, tenant text);
INSERT INTO notes (tenant) VALUES ('a'), ('b');
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
"""
FORCE = "ALTER TABLE notes FORCE ROW LEVEL SECURITY;"
POLICY = "CREATE POLICY own ON notes {} USING (tenant = current_setting('app.tenant'));"
ADMINS = "CREATE POLICY every ON notes TO admins USING (true);"
GRANTS = "GRANT SELECT, INSERT ON notes TO app; GRANT USAGE ON notes_id_seq TO app;"
SEEDS = {
    "enabled": (POLICY.format(""), None),
    "forced": (FORCE + POLICY.format(""), None),
    "beside one for another role": (POLICY.format("") + ADMINS, None),
    "for a role that is missing": (POLICY.format("TO app"), None),
    "for one of two roles": (POLICY.format("TO app") + ADMINS, "app"),
    "with a role and grants": ("CREATE ROLE app LOGIN;" + POLICY.format("") + GRANTS, "app"),
    "forced on its owner": (FORCE + POLICY.format("") + "ALTER TABLE notes OWNER TO app;", "app"),
}


def tenants(db):
    return [tenant for (tenant,) in db.execute("SELECT tenant FROM notes")]


@pytest.fixture
def seed(tmp_path):
    return tmp_path / "seed.sql"


@pytest.mark.parametrize(("rest", "role"), SEEDS.values(), ids=SEEDS)
def test_the_app_sees_and_writes_only_its_tenant_and_checks_see_all(postgres_url, seed, rest, role):
    seed.write_text(TABLE + rest)
    with PostgresWorld(seed, postgres_url, role=role) as world:
        world.reset()
        with psycopg.connect(world.url, autocommit=True) as app:
            for _ in range(2):
                app.execute("DISCARD ALL")  # as a pool may
                app.execute("RESET ROLE; SET app.tenant = 'a'")
                app.execute("INSERT INTO notes (tenant) VALUES ('a')")
                with pytest.raises(psycopg.errors.InsufficientPrivilege, match="row-level"):
                    app.execute("INSERT INTO notes (tenant) VALUES ('b')")
                assert (tenants(app), tenants(world.connection)) == (["a", "a"], ["a", "b", "a"])
                assert [change.after for change in world.changes()] == [{"id": 3, "tenant": "a"}]
                world.connection.execute("ALTER TABLE notes DISABLE ROW LEVEL SECURITY")
                world.reset()
    with psycopg.connect(postgres_url) as admin:
        assert not admin.execute("SELECT FROM pg_roles WHERE rolname ~ '^a(pp|dmins)'").rowcount


def test_a_role_keeps_the_rights_and_settings_that_the_seed_gives_it(seed):
    server.programs()
    seed.write_text(f"""{TABLE} CREATE ROLE app; {GRANTS} {POLICY.format("")}
        ALTER ROLE app SET app.tenant = 'b'; ALTER ROLE app SET search_path = other, public;""")
    with PostgresWorld(seed, role="app") as world:
        world.reset()
        with psycopg.connect(world.url) as app:
            assert tenants(app) == ["b"]
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                app.execute("DELETE FROM notes")
    assert world.seed_hash() != PostgresWorld(seed).seed_hash()


def test_a_superuser_as_the_role_sees_every_row(postgres_url, seed):
    seed.write_text(TABLE + FORCE + POLICY.format(""))
    with PostgresWorld(seed, postgres_url, role="postgres") as world:
        world.reset()
        with psycopg.connect(world.url) as app:
            assert tenants(app) == ["a", "b"]


def test_a_migrations_policy_binds_and_reads_the_pinned_clock(postgres_url):
    def migrate(url):
        with psycopg.connect(url) as db:
            db.execute(TABLE + FORCE + "CREATE VIEW listed AS TABLE notes;")
            db.execute("CREATE POLICY p ON notes USING (id = extract(day FROM CURRENT_DATE - 1))")

    def look():
        with psycopg.connect(world.url) as app:
            app.execute("ALTER TABLE notes ADD size int")
            return app.execute("SELECT tenant FROM listed").fetchall()

    with (
        PostgresWorld(migrate, postgres_url) as world,
        Sandbox(world=world, now="2026-05-03") as box,
    ):
        assert box.wrap(look)() == [("b",)]


def test_a_connection_that_a_migration_left_open_would_not_be_bound_so_it_stops(postgres_url):
    pool = []

    def migrate(url):
        pool.append(psycopg.connect(url, autocommit=True))
        pool[0].execute(TABLE + POLICY.format(""))

    with pytest.raises(SandboxError, match=r"left a connection open.*dispose"):
        PostgresWorld(migrate, postgres_url).reset()
    pool[0].close()
