"""What a sender gives with a contract is checked, in whatever container it comes."""

import pytest

from remit import Artifact, Note, System, workflow

NOTE = Note(source="a", text="Hello.")
DRAFT = Artifact(id="x:0.1", kind="draft", author="a", content="Text.")


async def sent_with(**terms):
    received = []

    @workflow
    async def child(ctx, contract):
        received.append(contract)

    @workflow(members=[child])
    async def parent(ctx, contract):
        await ctx.delegate(child, "go", **terms)

    async with System(parent) as system:
        return await system.run("go"), received


@pytest.mark.parametrize(
    ("term", "given", "expected"),
    [
        ("context", [NOTE], (NOTE,)),
        ("context", iter([NOTE]), (NOTE,)),
        ("context", [NOTE, {"source": "a", "text": "Hello."}], (NOTE, NOTE)),
        ("artifacts", (DRAFT, DRAFT.ref), (DRAFT.ref, DRAFT.ref)),
        ("acceptance", {"Short."}, ("Short.",)),
    ],
)
async def test_items_arrive_as_a_tuple_of_their_type(term, given, expected):
    _, [contract] = await sent_with(**{term: given})
    assert getattr(contract, term) == expected


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        ({"acceptance": "Short."}, "acceptance"),
        ({"acceptance": ["Short.", 3]}, "acceptance.1"),
        ({"context": ["Hello."]}, "context.0"),
        ({"contexts": []}, "no term 'contexts'. Did you mean 'context'"),
    ],
)
async def test_anything_else_is_refused_by_name_and_nothing_is_sent(terms, problem):
    outcome, received = await sent_with(**terms)
    assert problem in outcome.error and not received
