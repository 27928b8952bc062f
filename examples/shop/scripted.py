"""A scripted model and a simulated customer, so that the example needs no key."""

import ast
import random
import re
from contextlib import suppress

from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

REASONS = ["The customer asked.", "It arrived damaged.", "Refunded as a courtesy."]


def customer(wish: dict):
    """Opens with the wish's message, and then answers the agent's questions."""
    opening = [wish["message"]]

    def reply(said: str) -> str | None:
        if opening:
            return opening.pop()
        if said.startswith("Which order"):
            return f"It is order {wish['order']}."
        return wish.get("answer", "Yes, please.") if said.endswith("?") else None

    return reply


def model(seed: object) -> ScriptedModel:
    """As a real one does, it takes another way to its answer for each `seed`."""
    turns = _desk(random.Random(str(seed)))
    next(turns)

    def respond(call):
        heard = call.input[-1].get("output") or call.input[-1]["content"]
        with suppress(ValueError, SyntaxError):  # a tool's result is a literal, but not its crash
            heard = ast.literal_eval(heard)
        if isinstance(turn := turns.send(heard), str):
            return [assistant_message(turn)]
        return [function_call(*turn, call_id=f"call-{len(call.input)}")]

    return ScriptedModel([ModelStep.respond(respond)] * 30)


def _desk(draw):
    """Yields a call or a text, and is sent the result or the customer's reply."""
    message = yield
    numbers = [int(number) for number in re.findall(r"\d+", message)]
    if draw.random() < 0.4:
        yield "list_orders", {}
    if message.startswith("Refund"):
        yield "transfer_to_refunds", {}
        yield (yield from _refund(draw, *numbers))
    elif message.startswith("Where"):
        order = yield "get_order", {"order_id": numbers[0]}
        yield _trouble(order) or f"Order {numbers[0]} is {order['status']}."
    else:
        yield (yield from _shop(draw, message))


def _refund(draw, amount, order_id=None):
    order_id = order_id or int(re.findall(r"\d+", (yield "Which order is it?"))[0])
    if trouble := _trouble(order := (yield "get_order", {"order_id": order_id})):
        return trouble
    if not (yield f"Shall I refund {amount} of order {order_id}?").startswith("Yes"):
        return "I have refunded nothing."
    asked = {"order_id": order_id, "amount": amount, "reason": draw.choice(REASONS)}
    done = yield "refund", asked
    if isinstance(done, str) or draw.random() < 0.5:  # after a crash, it may have gone through
        now = yield "get_order", {"order_id": order_id}
        if isinstance(done, str):
            done = (yield "refund", asked) if now == order else now
    return _trouble(done) or f"I have refunded {amount}."


def _shop(draw, message):
    wanted = re.findall(r"(\d+) (\w+?)s?\b", message)
    for count, product in draw.sample(wanted, len(wanted)):
        for part in [1] * int(count) if draw.random() < 0.3 else [int(count)]:
            if trouble := _trouble((yield "add_to_cart", {"product": product, "count": part})):
                return trouble
    cart = yield "view_cart", {}
    if "check out" not in message or not (yield f"Shall I order {cart}?").startswith("Yes"):
        return f"Your cart holds {cart}."
    done = yield "check_out", {}
    return _trouble(done) or f"Order {done['order']} is placed, for {done['total']}."


def _trouble(result) -> str | None:
    if isinstance(result, dict) and result:
        return result.get("error")
    return "Sorry, something went wrong."
