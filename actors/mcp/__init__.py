"""The MCP client. Only `connection` and `transports` import the SDK, and only once a server starts."""
