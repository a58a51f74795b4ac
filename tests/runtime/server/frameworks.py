"""openai-agents, pointed at a server of the tests', with its tracing off."""

import asyncio
import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import agents
import openai

agents.set_tracing_disabled(True)


def run_agent(server, agent, task, *, stream=False):
    """The client is the only setting that is not the framework's default."""

    async def run():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", timeout=3000, http_client=transport
        ) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not stream:
                return await agents.Runner.run(agent, task, run_config=config)
            result = agents.Runner.run_streamed(agent, task, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run())
