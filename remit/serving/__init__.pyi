from .acp_agent import Project as Project
from .acp_agent import serve_acp as serve_acp
from .mcp_tools import mcp_server as mcp_server
from .mcp_transports import serve_http as serve_http
from .mcp_transports import serve_stdio as serve_stdio
