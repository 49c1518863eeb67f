"""The OpenAI Agents SDK. It has no workflow engine: its documented chain is a loop over `Runner.run`."""

from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from benchmarks.compare.job import INSTRUCTION, Job, Run, in_a_row


class Instant(Model):
    def __init__(self, decide) -> None:
        self.decide = decide

    async def get_response(self, system_instructions, input, *_, **__) -> ModelResponse:
        return ModelResponse(output=[await self.decide(input[-1])], usage=Usage(), response_id=None)

    stream_response = None


def saying(text: str) -> ResponseOutputMessage:
    content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
    return ResponseOutputMessage(id="message", type="message", role="assistant", status="completed", content=content)


def runner(agent: Agent, job: Job) -> Run:
    config = RunConfig(tracing_disabled=True)

    async def run(text: str) -> str:
        return (await Runner.run(agent, text, run_config=config, max_turns=job.size)).final_output

    return run


async def chain(job: Job) -> Run:
    async def decide(item):
        return saying(await job.areply(item["content"]))

    return in_a_row([runner(Agent(name, instructions=INSTRUCTION, model=Instant(decide)), job) for name in job.names])


async def handoffs(job: Job) -> Run:
    def peer(name: str, targets: list[Agent]) -> Agent:
        async def decide(_):
            if target := job.route(name):
                return ResponseFunctionToolCall(
                    type="function_call", call_id=name, name=f"transfer_to_{target}", arguments="{}"
                )
            return saying(job.final)

        return Agent(name, instructions=INSTRUCTION, model=Instant(decide), handoffs=targets)

    following: list[Agent] = []
    for name in reversed(job.names):
        following = [peer(name, following)]
    return runner(following[0], job)
