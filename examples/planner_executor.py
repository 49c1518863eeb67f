"""PlannerExecutor: a plan is a dependency graph, and a blocker brings a second version.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Plan, PlannerExecutor, PlanStep, StepReport

root = PlannerExecutor(
    "trip", [Agent("rail", "Book trains."), Agent("air", "Book flights."), Agent("inn", "Book rooms.")]
)

room = PlanStep(id="room", executor="inn", objective="Book a room for the day of arrival.", depends_on=["travel"])
by_rail = Plan(steps=[PlanStep(id="travel", executor="rail", objective="Book a train to Oslo."), room])
by_air = Plan(steps=[PlanStep(id="travel", executor="air", objective="Book a flight to Oslo."), room])
model = ScriptedModel(
    {
        "trip-planner": [by_rail, by_air],
        "rail": [StepReport(blocker="The line is closed.")],
        "air": [StepReport(observations="You land on Friday.")],
        "inn": [StepReport(observations="A room is booked from Friday.")],
    }
)

with model, System(root, model=model) as system:
    outcome = system.run_sync("Get me to Oslo")
assert outcome.ok, outcome.error
print(outcome.output)
print(*outcome.caveats)
