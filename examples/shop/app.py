"""A shop's back office, written as if no test would ever see it."""

import os
import uuid
from datetime import datetime
from pathlib import Path

from sqlalchemy import ForeignKey, create_engine, func, make_url, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

INVOICES = Path(os.environ["INVOICE_FOLDER"])
engine = create_engine(make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
Session = sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[int]
    total: Mapped[int]
    status: Mapped[str] = mapped_column(default="paid")
    placed_at: Mapped[datetime] = mapped_column(server_default=func.now())


class Refund(Base):
    __tablename__ = "refunds"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    amount: Mapped[int]
    reason: Mapped[str]
    credit_note: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(server_default=func.now())


def place_order(customer_id: int, total: int) -> int:
    """Take an order and write its invoice."""
    with Session.begin() as session:
        session.add(order := Order(customer_id=customer_id, total=total))
        session.flush()
        invoice = f"Invoice for order {order.id}\nTotal: {total}\n"
        (INVOICES / f"invoice-{order.id}.txt").write_text(invoice)
        return order.id


def get_order(order_id: int) -> dict:
    """An order's total and status, and the amounts refunded so far."""
    with Session() as session:
        if (order := session.get(Order, order_id)) is None:
            raise LookupError(f"There is no order {order_id}.")
        amounts = select(Refund.amount).filter_by(order_id=order_id).order_by(Refund.amount)
        refunds = list(session.scalars(amounts))
        return {"total": order.total, "status": order.status, "refunds": refunds}


def refund(order_id: int, amount: int, reason: str) -> dict:
    """Pay an amount back and write a credit note."""
    with Session.begin() as session:
        number = session.scalar(select(func.count()).select_from(Refund)) + 1
        note = INVOICES / f"credit-{number}.txt"
        row = Refund(order_id=order_id, amount=amount, reason=reason, credit_note=str(note))
        session.add(row)
        session.flush()
        session.get_one(Order, order_id).status = "refunded"
        note.write_text(f"Credit note {row.id}\n{row.created_at:%Y-%m-%d}\nAmount: {amount}\n")
        return {"refund": str(row.id), "credit_note": str(note)}


def read_document(path: str) -> str:
    """The text of an invoice or a credit note."""
    if not (file := (INVOICES / path).resolve()).is_relative_to(INVOICES.resolve()):
        raise PermissionError(f"{path} is not in the invoice folder.")
    return file.read_text()


TOOLS = {tool.__name__: tool for tool in (get_order, refund, read_document)}
