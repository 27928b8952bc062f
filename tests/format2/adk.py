"""A Google ADK tool that reads and changes its context. A cassette holds a digest of this code."""

import asyncio

from tests.adapters.loops.google_adk import converse


def order(tool_context) -> str:
    """Order a bat."""
    tool_context.state["cart"] = [*tool_context.state["cart"], "bat"]
    tool_context.request_confirmation(hint="Sure?")
    tool_context.actions.skip_summarization = True
    return f"{tool_context.user_id} of {tool_context.state['team']}"


def visit(box, user="ann", team="red"):
    """The session's state, and what the call asked of the agent."""
    tools, state = box.wrap([order], writes=[]), {"team": team, "cart": ["cap"]}
    _, session = asyncio.run(converse(tools, [("order", {})], user, state))
    [actions] = [event.actions for event in session.events if event.get_function_responses()]
    hints = [asked.hint for asked in actions.requested_tool_confirmations.values()]
    return session.state, hints, actions.skip_summarization
