"""A real model that thinks, under a real agent framework."""

import pytest

from tests.runtime.server.harness import Server

ATTEMPTS = 8  # the framework's default is to sample, and so small a model often skips a step


@pytest.mark.real
@pytest.mark.timeout(3600)
def test_smollm3_finishes_a_task_that_needs_two_calls():
    from tests.runtime.server.frameworks import agents, run_agent

    calls = []

    @agents.function_tool
    def find_room(person: str) -> str:
        """Give the number of a person's room."""
        calls.append(person)
        return f"{person} is in room 417."

    @agents.function_tool
    def get_door_code(building: str) -> str:
        """Give the door code of a building."""
        calls.append(building)
        return f"The door code of {building} is KX-9021."

    agent = agents.Agent(
        name="concierge",
        model="local",  # without a name it takes one of OpenAI's, and asks for no reasoning
        instructions="Call the tools to get facts, and never guess them. "
        "Once you have their results, answer the user in plain words.",
        tools=[find_room, get_door_code],
    )
    flags = "--quantization", "q4f16_1", "--overrides", "context_window_size=4096"
    with Server(["HuggingFaceTB/SmolLM3-3B"], *flags, rigged=False, wait=False) as server:
        server.wait_until_serving(1800)
        for attempt in range(1, ATTEMPTS + 1):
            calls.clear()
            result = run_agent(server, agent, "Look up Mira's room number, and the door code of the building Orion.")
            print(f"attempt {attempt}: {calls} {result.final_output!r}")
            assert "think>" not in result.final_output
            thought = any(item.type == "reasoning_item" for item in result.new_items)
            if thought and "417" in result.final_output and "KX-9021" in result.final_output:  # only the tools know
                break
        else:
            pytest.fail("no attempt both thought and gave the two answers")
    assert set(calls) == {"Mira", "Orion"}
    usage = result.context_wrapper.usage
    assert usage.output_tokens_details.reasoning_tokens > 20 and usage.input_tokens_details.cached_tokens > 0
