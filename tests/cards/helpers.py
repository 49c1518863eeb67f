import shlex
import sys
from pathlib import Path
from textwrap import dedent

SERVER = shlex.join([sys.executable, str(Path(__file__).with_name("notes_server.py"))])


def write(files, folder="team"):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"))
    return folder


def card(fields="", body="Help."):
    return f"---\n{fields}\n---\n{body}\n"


def tool_names(agent):
    return {tool.name for tool in agent.declared_tools()}


def offered(request):
    return {tool["name"] for tool in request.tools}
