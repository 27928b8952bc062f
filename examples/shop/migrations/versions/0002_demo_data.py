"""Some products, and the orders of two invented customers."""

from alembic import op

revision, down_revision = "0002", "0001"


def upgrade():
    op.execute("INSERT INTO products VALUES ('mug', 12), ('kettle', 40), ('grinder', 65)")
    op.execute(
        """
        INSERT INTO orders (customer_id, total, status, charge) VALUES
            (1, 80, 'shipped', 'ch_1'),
            (1, 45, 'cancelled', 'ch_2'),
            (2, 325, 'delivered', 'ch_3')
        """
    )
