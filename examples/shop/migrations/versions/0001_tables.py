"""Products, orders and refunds."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0001", None


def upgrade():
    op.create_table(
        "products",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("price", sa.Integer, nullable=False),
    )
    op.create_table(
        "orders",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("customer_id", sa.Integer, nullable=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("charge", sa.Text, nullable=False),
        sa.Column("placed_at", sa.DateTime(True), server_default=sa.func.now()),
    )
    op.create_table(
        "refunds",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("order_id", sa.Integer, sa.ForeignKey("orders.id"), nullable=False),
        sa.Column("amount", sa.Integer, sa.CheckConstraint("amount > 0", name="is_positive")),
        sa.Column("reason", sa.Text, nullable=False),
    )
