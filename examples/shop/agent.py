"""The shop's support agent, on the OpenAI Agents SDK. The front desk hands refunds on."""

from collections.abc import Callable

from agents import Agent, Model, RunConfig, Runner, RunResult, function_tool

from examples.shop import app

get_order = function_tool(app.get_order)
refunds = Agent(
    "refunds",
    instructions="Look at the order, and ask the customer before you refund it.",
    tools=[get_order, function_tool(app.refund)],
)
desk = Agent(
    "desk",
    instructions="Help with orders and the cart. Ask the customer before you check out.",
    tools=[
        get_order,
        *map(function_tool, [app.list_orders, app.view_cart, app.add_to_cart, app.check_out]),
    ],
    handoffs=[refunds],
)


async def chat(customer_id: int, user: Callable[[str], str | None], model: Model) -> RunResult:
    """One conversation. `user` is given what the agent said, and replies until it is done."""
    app.current_customer.set(customer_id)
    config = RunConfig(model=model, tracing_disabled=True)
    result = await Runner.run(desk, user("How can I help?"), run_config=config)
    while said := user(result.final_output):
        history = [*result.to_input_list(), {"role": "user", "content": said}]
        result = await Runner.run(result.last_agent, history, run_config=config)
    return result
