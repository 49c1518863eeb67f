"""AutoGen: `AssistantAgent.on_messages`, the lowest public way in. An agent holds one run's history at a time."""

import json

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import TextMessage
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import ChatCompletionClient, CreateResult, ModelInfo, RequestUsage

from benchmarks.compare.job import INSTRUCTION, Job, Run


class Instant(ChatCompletionClient):
    model_info = ModelInfo(
        vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False
    )

    def __init__(self, decide) -> None:
        self.decide = decide

    async def create(self, messages, **_) -> CreateResult:
        content = await self.decide(messages[-1].content)
        reason = "stop" if isinstance(content, str) else "function_calls"
        return CreateResult(finish_reason=reason, content=content, usage=RequestUsage(0, 0), cached=False)

    create_stream = close = actual_usage = total_usage = count_tokens = remaining_tokens = capabilities = None


def runner(decide, **options) -> Run:
    agent = AssistantAgent("agent", Instant(decide), system_message=INSTRUCTION, **options)

    async def run(text: str) -> str:
        token = CancellationToken()
        response = await agent.on_messages([TextMessage(content=text, source="user")], token)
        await agent.on_reset(token)
        return response.chat_message.content

    return run


async def single(job: Job) -> Run:
    return runner(job.areply)


async def tool_loop(job: Job) -> Run:
    async def decide(content):
        if page := job.next_page(content if isinstance(content, str) else content[0].content):
            return [FunctionCall(f"call{page}", json.dumps({"page": page}), "lookup")]
        return job.final

    return runner(decide, tools=[job.async_lookup()], max_tool_iterations=job.size + 1)
