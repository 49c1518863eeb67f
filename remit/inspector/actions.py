"""What the inspector can do beyond the web app's `/runs` routes."""

from fastapi import APIRouter
from pydantic import BaseModel

from remit import new_id
from remit.serving.web.visits import Visiting

router = APIRouter()


class NewFork(BaseModel):
    conversation: str
    turns: int


def new_conversation() -> str:
    return f"chat-{new_id(8)}"


@router.post("/fork")
async def fork(visit: Visiting, new: NewFork) -> dict[str, str]:
    await visit.system.journal.fork(new.conversation, id := new_conversation(), turns=new.turns)
    return {"conversation": id}
