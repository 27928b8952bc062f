from typing import ClassVar

from google.adk import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool, preload_memory
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from tests.adapters.teams import script


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        replies = (part.function_response for part in llm_request.contents[-1].parts)
        call = script.turn(self.model, lambda _: next(filter(None, replies)).response["result"])
        part = types.Part(text="done")
        if call:
            part = types.Part(function_call=dict(zip(["name", "args", "id"], call, strict=True)))
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


class Remote(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return []


class Team:
    options: ClassVar = {}

    def __init__(self, stock, sell, echo):
        def agent(name, *tools, **more):
            return Agent(name=name, model=Scripted(model=name), tools=[*tools], **more)

        asked, last = agent("asked", echo), agent("next", FunctionTool(sell))
        self.agent = agent("front", stock, AgentTool(asked), sub_agents=[last])
        self.all = self.agent, asked, last

    def tools(self):
        return [(tool, getattr(tool, "func", None)) for agent in self.all for tool in agent.tools]

    def add_other_tools(self):
        self.agent.tools += [preload_memory, Remote()]
        return "Remote"

    async def run(self, agent=None, **calls):
        hand_over = "transfer_to_agent", {"agent_name": "next"}
        seen = script.begin(**calls, ask=("asked", {"request": "go"}), hand_over=hand_over)
        await InMemoryRunner(agent or self.agent).run_debug("go", quiet=True)
        return seen

    def run_a_copy(self, **calls):
        return self.run(self.agent.clone({"model": Scripted(model="front")}), **calls)
