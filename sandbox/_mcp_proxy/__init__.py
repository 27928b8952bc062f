"""`sandbox mcp`: a stdio MCP server that stands in for another, through a sandbox."""
