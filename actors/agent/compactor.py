"""The run behind `System.compact`."""

from remit.actors.agent.agent import Agent
from remit.actors.agent.compaction import Compaction
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.core.definition import Workflow
from remit.protocol.messages import Contract


class Compactor(Workflow):
    """Compacts the transcript of each agent in the conversation, with that agent's model. Gives their names."""

    async def handle(self, ctx: Context, contract: Contract) -> list[str]:
        task, run, compacted = ctx.task, ctx.task.run, []
        for place in sorted(run.conversation.places if run.conversation else ()):
            actor = run.runtime.tree.by_name.get(place.rpartition(":")[2])
            if actor is None or not isinstance(actor.definition, Agent) or not run.history(place).entries:
                continue
            models, settings = actor.resource.choose(run, actor)
            await models[0].prepare()
            transcript, step = Transcript.of(run.history(place)), task.next_step()
            compaction = Compaction(task, transcript, models, settings, None)
            if await compaction.replay(step) or await compaction.run(step, transcript.offer, forced=True):
                compacted.append(actor.name)
        return list(dict.fromkeys(compacted))


COMPACTOR = Compactor("compaction")
