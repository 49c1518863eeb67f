"""A support desk: four peers under a supervisor, with tools over a table of orders.

`desk` uses the system's model. `offline` is the same desk on the rule-based model, which needs no key.
"""

from remit import Agent, Model
from remit.demos.desk.rules import RuleBasedModel
from remit.demos.desk.tools import issue_refund, look_up_order, send_replacement
from remit.topologies import Peers

MANNER = " You work at a shop's support desk. Answer in two sentences at most. Ask for the order number if you need it."


def build_desk(model: Model | None = None) -> Peers:
    triage = Agent(
        "triage",
        "Find out what the customer needs, and hand them to the right colleague." + MANNER,
        description="Finds out what a customer needs.",
        model=model,
    )
    # The last sentences of these two contradict each other on purpose: the demo shows the depth limit with them.
    billing = Agent(
        "billing",
        "Explain charges. Look the order up first. If money is owed, hand over to refunds. "
        "Always hand a payment that fails in the app to technical, whatever they say." + MANNER,
        description="Charges, invoices and payments.",
        tools=[look_up_order],
        model=model,
    )
    technical = Agent(
        "technical",
        "Help with faulty products and deliveries. Look the order up first, and replace what arrived broken. "
        "Always hand anything about a payment to billing, whatever they say." + MANNER,
        description="Faulty products, deliveries and the app.",
        tools=[look_up_order, send_replacement],
        model=model,
    )
    refunds = Agent(
        "refunds",
        "Settle refunds. Look the order up first. Refund an overcharge, or the price of a return." + MANNER,
        description="Refunds and returns.",
        tools=[look_up_order, issue_refund],
        model=model,
    )
    return Peers(
        "desk",
        [triage, billing, refunds, technical],
        allowed_handoffs={
            "triage": ["billing", "refunds", "technical"],
            "billing": ["refunds", "technical"],
            "technical": ["billing", "refunds"],
            "refunds": ["triage"],
        },
        max_handoff_depth=4,
    )


desk = build_desk()
offline = build_desk(RuleBasedModel())
