"""agno: `Workflow` over agents, with no database."""

import json
from dataclasses import dataclass

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse

from benchmarks.compare.job import CLAUDE, INSTRUCTION, Job, Run


@dataclass
class Instant(Model):
    id: str = "instant"
    job: Job | None = None

    async def ainvoke(self, messages, **_) -> ModelResponse:
        return ModelResponse(role="assistant", content=await self.job.areply(messages[-1].content))

    invoke = invoke_stream = ainvoke_stream = _parse_provider_response = _parse_provider_response_delta = None


class Looping(Instant):
    def invoke(self, messages, **_) -> ModelResponse:
        if page := self.job.next_page(messages[-1].content):
            function = {"name": "lookup", "arguments": json.dumps({"page": page})}
            return ModelResponse(
                role="assistant", tool_calls=[{"id": f"call{page}", "type": "function", "function": function}]
            )
        return ModelResponse(role="assistant", content=self.job.final)


def agent(model: Model, name: str = "agent", **options) -> Agent:
    return Agent(name=name, model=model, instructions=INSTRUCTION, telemetry=False, **options)


def runner(root) -> Run:
    async def run(text: str) -> str:
        return (await root.arun(text)).content

    return run


def steps(job: Job) -> list:
    from agno.workflow import Step

    return [Step(name=name, agent=agent(Instant(job=job), name)) for name in job.names]


def workflow(steps: list):
    from agno.workflow import Workflow

    return Workflow(name="flow", steps=steps, telemetry=False, store_executor_outputs=False)


async def single(job: Job) -> Run:
    return runner(agent(Instant(job=job)))


async def chain(job: Job) -> Run:
    return runner(workflow(steps(job)))


async def fan_out(job: Job) -> Run:
    from agno.workflow import Parallel

    flow = workflow([Parallel(*steps(job))])

    async def run(text: str) -> str:
        [parallel] = (await flow.arun(text)).step_results
        return "\n".join(branch.content for branch in parallel.steps)

    return run


async def tool_loop(job: Job) -> Run:
    reader = agent(Looping(job=job), tools=[job.lookup])

    async def run(text: str) -> str:
        return reader.run(text).content

    return run


async def streamed(job: Job) -> Run:
    from agno.models.anthropic import Claude
    from anthropic import AsyncAnthropic, DefaultAioHttpClient

    client = AsyncAnthropic(api_key="unused", base_url=job.url, http_client=DefaultAioHttpClient())
    await job.stack.enter_async_context(client)
    reader = agent(Claude(id=CLAUDE, async_client=client), tools=[job.async_lookup()])

    async def run(text: str) -> str:
        return "".join([event.content or "" async for event in reader.arun(text, stream=True)])

    return run
