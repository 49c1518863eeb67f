"""fast-agent: its plainest agent class, with history, logging and the console display off."""

from fast_agent.agents.agent_types import AgentConfig
from fast_agent.agents.llm_agent import LlmAgent
from fast_agent.agents.workflow.chain_agent import ChainAgent
from fast_agent.agents.workflow.parallel_agent import ParallelAgent
from fast_agent.config import LoggerSettings, Settings
from fast_agent.context import Context, initialize_context
from fast_agent.llm.internal.passthrough import PassthroughLLM
from fast_agent.mcp.prompt import Prompt
from fast_agent.types.llm_stop_reason import LlmStopReason

from benchmarks.compare.job import INSTRUCTION, Job, Run


async def quiet_context() -> Context:
    logger = LoggerSettings(type="none", progress_display=False, show_chat=False, show_tools=False, streaming="none")
    return await initialize_context(Settings(logger=logger, session_history=False), store_globally=True)


def config(name: str) -> AgentConfig:
    return AgentConfig(name, instruction=INSTRUCTION, use_history=False)


async def agent(name: str, context: Context, decide) -> LlmAgent:
    class Instant(PassthroughLLM):
        async def _apply_prompt_provider_specific(self, messages, *_, **__):
            return Prompt.assistant(await decide(messages[-1].last_text()), stop_reason=LlmStopReason.END_TURN)

    made = LlmAgent(config(name), context=context)
    await made.attach_llm(Instant)
    return made


async def chain(job: Job) -> Run:
    context = await quiet_context()
    agents = [await agent(name, context, job.areply) for name in job.names]
    return ChainAgent(config("chain"), agents, context=context).send


async def fan_out(job: Job) -> Run:
    async def unchanged(text: str) -> str:
        return text

    context = await quiet_context()
    agents = [await agent(name, context, job.areply) for name in job.names]
    join = await agent("join", context, unchanged)
    return ParallelAgent(config("fan"), join, agents, include_request=False, context=context).send
