"""Work on a user's project, which the command and the MCP server share."""
