from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart

agent = Agent("openai:gpt-4o", instructions="Help with orders.")


@agent.tool_plain
def lookup_order(id: str) -> str:
    """Find an order."""
    return f"{id} is 40 days old"


def pydantic_ai(messages):
    history = [
        ModelRequest.user_text_prompt(message["content"])
        if message["role"] == "user"
        else ModelResponse([TextPart(message["content"])])
        for message in messages[:-1]
    ]
    return agent.run_sync(messages[-1]["content"], message_history=history).output
