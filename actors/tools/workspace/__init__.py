"""Shell and file tools, and the replaceable runtime under them."""

from remit.actors.tools.workspace.base import Process, Workspace
from remit.actors.tools.workspace.files import Files
from remit.actors.tools.workspace.local import LocalWorkspace
from remit.actors.tools.workspace.shell import Shell

__all__ = ["Files", "LocalWorkspace", "Process", "Shell", "Workspace"]
