import asyncio

from alembic import context
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine

from examples.shop import app


def migrate(connection):
    context.configure(connection=connection, target_metadata=app.Base.metadata)
    context.run_migrations()


async def main():
    async with create_async_engine(app.engine.url, poolclass=NullPool).begin() as connection:
        await connection.run_sync(migrate)


asyncio.run(main())
