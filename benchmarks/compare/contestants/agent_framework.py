"""Microsoft's Agent Framework: `RawAgent`, its agent without the middleware and telemetry layers."""

from agent_framework import BaseChatClient, ChatResponse, Content, FunctionInvocationLayer, Message, RawAgent

from benchmarks.compare.job import INSTRUCTION, Job, Run


class Instant(BaseChatClient):
    def __init__(self, decide, **options) -> None:
        super().__init__(**options)
        self.decide = decide

    async def _inner_get_response(self, *, messages, **_) -> ChatResponse:
        return ChatResponse(messages=[Message("assistant", [await self.decide(messages[-1])])])


class WithTools(FunctionInvocationLayer, Instant):
    pass


def runner(client: Instant, **options) -> Run:
    agent = RawAgent(client=client, name="agent", instructions=INSTRUCTION, **options)

    async def run(text: str) -> str:
        return (await agent.run(text)).text

    return run


async def single(job: Job) -> Run:
    return runner(Instant(lambda message: job.areply(message.text)))


async def workflow(job: Job, side_by_side: bool) -> Run:
    from agent_framework import Executor, WorkflowBuilder, WorkflowContext, handler

    class Node(Executor):
        def __init__(self, name: str, agent: Run | None, is_last: bool) -> None:
            super().__init__(id=name)
            self.agent, self.is_last = agent, is_last

        @handler
        async def take(self, text: str, ctx: WorkflowContext[str, str]) -> None:
            pass_on = ctx.yield_output if self.is_last else ctx.send_message
            await pass_on(await self.agent(text) if self.agent else text)

    nodes = [Node(name, await single(job), side_by_side or name not in job.successor) for name in job.names]
    start = Node("start", None, False) if side_by_side else nodes[0]
    builder = WorkflowBuilder(start_executor=start, output_from="all")
    flow = (builder.add_fan_out_edges(start, nodes) if side_by_side else builder.add_chain(nodes)).build()

    async def run(text: str) -> str:
        return "\n".join((await flow.run(text)).get_outputs())

    return run


async def chain(job: Job) -> Run:
    return await workflow(job, side_by_side=False)


async def fan_out(job: Job) -> Run:
    return await workflow(job, side_by_side=True)


async def tool_loop(job: Job) -> Run:
    async def decide(message: Message):
        if page := job.next_page(message.text or message.contents[0].result):
            return Content.from_function_call(call_id=f"call{page}", name="lookup", arguments={"page": page})
        return job.final

    limits = {"max_iterations": job.size + 1}
    return runner(WithTools(decide=decide, function_invocation_configuration=limits), tools=[job.async_lookup()])
