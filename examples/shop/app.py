"""A shop's back office, written as if no test would ever see it."""

import uuid
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import datetime

import httpx
import redis.asyncio
from pydantic_settings import BaseSettings
from sqlalchemy import DateTime, ForeignKey, func, make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Settings(BaseSettings):
    database_url: str
    redis_url: str
    payments_url: str
    refund_limit: int = 200


settings = Settings()
engine = create_async_engine(make_url(settings.database_url).set(drivername="postgresql+asyncpg"))
Session = async_sessionmaker(engine, expire_on_commit=False)
carts = redis.asyncio.from_url(settings.redis_url, decode_responses=True)
payments = httpx.AsyncClient(base_url=settings.payments_url, trust_env=False)
current_customer: ContextVar[int] = ContextVar("current_customer")


@asynccontextmanager
async def lifespan():
    yield
    await payments.aclose()
    await carts.aclose()
    await engine.dispose()


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    name: Mapped[str] = mapped_column(primary_key=True)
    price: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[int]
    total: Mapped[int]
    status: Mapped[str] = mapped_column(default="paid")
    charge: Mapped[str]
    placed_at: Mapped[datetime] = mapped_column(DateTime(True), server_default=func.now())


class Refund(Base):
    __tablename__ = "refunds"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    amount: Mapped[int]
    reason: Mapped[str]


async def list_orders() -> list[dict]:
    """The customer's orders."""
    async with Session() as session:
        mine = select(Order).filter_by(customer_id=current_customer.get()).order_by(Order.id)
        return [{"id": order.id, "status": order.status} for order in await session.scalars(mine)]


async def get_order(order_id: int) -> dict:
    """One of the customer's orders: its total, its status, and what was refunded so far."""
    async with Session() as session:
        if not (order := await _own_order(session, order_id)):
            return {"error": f"You have no order {order_id}."}
        refunded = await _refunded(session, order)
        return {"total": order.total, "status": order.status, "refunded": refunded}


async def view_cart() -> dict:
    """How many of each product the cart holds."""
    return {name: int(count) for name, count in sorted((await carts.hgetall(_cart())).items())}


async def add_to_cart(product: str, count: int) -> dict:
    """Put a product in the cart, which is kept for a day."""
    async with Session() as session:
        if not await session.get(Product, product):
            return {"error": f"We sell no {product}."}
    held = await carts.hincrby(_cart(), product, count)
    await carts.expire(_cart(), 24 * 60 * 60)
    return {product: held}


async def check_out() -> dict:
    """Charge the customer for the cart, and make an order of it."""
    if not (cart := await view_cart()):
        return {"error": "The cart is empty."}
    async with Session.begin() as session:
        products = await session.scalars(select(Product).where(Product.name.in_(cart)))
        total = sum(product.price * cart[product.name] for product in products)
        charge = await _pay("/charges", customer=current_customer.get(), amount=total)
        session.add(order := Order(customer_id=current_customer.get(), total=total, charge=charge))
    await carts.delete(_cart())
    return {"order": order.id, "total": total}


async def refund(order_id: int, amount: int, reason: str) -> dict:
    """Pay back some or all of an order."""
    if amount > settings.refund_limit:
        return {"error": f"A refund of over {settings.refund_limit} needs a manager."}
    async with Session.begin() as session:
        order = await _own_order(session, order_id)
        if not order or order.status == "cancelled":
            return {"error": f"Order {order_id} can't be refunded."}
        if amount > order.total - await _refunded(session, order):
            return {"error": f"Order {order_id} can't be refunded by that much."}
        session.add(row := Refund(order_id=order_id, amount=amount, reason=reason))
        await session.flush()
        await _pay("/refunds", charge=order.charge, amount=amount)
        order.status = "refunded"
    return {"refund": str(row.id)}


def _cart() -> str:
    return f"cart:{current_customer.get()}"


async def _own_order(session: AsyncSession, order_id: int) -> Order | None:
    mine = select(Order).filter_by(id=order_id, customer_id=current_customer.get())
    return await session.scalar(mine)


async def _refunded(session: AsyncSession, order: Order) -> int:
    return await session.scalar(select(func.sum(Refund.amount)).filter_by(order_id=order.id)) or 0


async def _pay(path: str, **payment: object) -> str:
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    response = await payments.post(path, json=payment, headers=headers)
    return response.raise_for_status().json()["id"]
