"""A real model that thinks, under a real agent framework."""

import pytest

from tests.runtime.server.harness import Server


@pytest.mark.real
@pytest.mark.timeout(3600)
def test_smollm3_finishes_a_task_that_needs_two_calls():
    from tests.runtime.server.frameworks import agents, run_agent

    calls = []

    @agents.function_tool
    def find_room(person: str) -> int:
        """Give the number of a person's room."""
        calls.append(person)
        return 417

    @agents.function_tool
    def get_door_code(building: str) -> str:
        """Give the door code of a building."""
        calls.append(building)
        return "KX-9021"

    # Only the tools know the two answers. While it thinks, this model goes on calling unless it is told when to stop.
    # Greedy, so that runs differ only by the date, which its template writes.
    agent = agents.Agent(
        name="concierge",
        instructions="Call each tool once. When you have the results, tell them to the user in one plain sentence.",
        tools=[find_room, get_door_code],
        model_settings=agents.ModelSettings(temperature=0),
    )
    flags = "--quantization", "q4f16_1", "--overrides", "context_window_size=4096"
    with Server(["HuggingFaceTB/SmolLM3-3B"], *flags, rigged=False, wait=False) as server:
        server.wait_until_serving(1800)
        result = run_agent(server, agent, "Give me Mira's room number, and the door code of the building Orion.")
    print(*(item.raw_item for item in result.new_items), result.context_wrapper.usage, sep="\n")
    assert sorted(calls) == ["Mira", "Orion"]
    assert "417" in result.final_output and "KX-9021" in result.final_output and "think>" not in result.final_output
    usage = result.context_wrapper.usage
    assert usage.output_tokens_details.reasoning_tokens > 20 and usage.input_tokens_details.cached_tokens > 0
    assert result.new_items[0].type == "reasoning_item"
