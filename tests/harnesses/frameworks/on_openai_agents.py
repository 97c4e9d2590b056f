from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def lookup_order(id: str) -> str:
    """Find an order."""
    return f"{id} is 40 days old"


model = OpenAIResponsesModel("gpt-4o", AsyncOpenAI())
agent = Agent(name="support", instructions="Help with orders.", tools=[lookup_order], model=model)


async def openai_agents(messages):
    return (await Runner.run(agent, messages)).final_output
