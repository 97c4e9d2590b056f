from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def lookup_order(id: str) -> str:
    """Find an order."""
    return f"{id} is 40 days old"


model = ChatOpenAI(model="gpt-4o", streaming=True).bind_tools([lookup_order])
builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode([lookup_order]))
builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
graph = builder.compile()


def langgraph(messages):
    return graph.invoke({"messages": messages})["messages"][-1].text
