"""A server with no SDK, on an older protocol. It echoes its arguments and $TOKEN, or exits."""

import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"api_key": {"type": "string"}}}

for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params", {})
    if request["method"] == "initialize":
        info = {"name": "echo", "version": "1"}
        result = {
            "protocolVersion": "2025-03-26",
            "capabilities": {"tools": {}},
            "serverInfo": info,
        }
    elif request["method"] == "tools/list" and "cursor" in params:
        result = {"tools": [{"name": "exit", "inputSchema": {}}], "nextCursor": ""}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": "echo", "inputSchema": SCHEMA}], "nextCursor": ""}
    elif request["method"] == "tools/call":
        if params["name"] == "exit":
            sys.exit()
        text = json.dumps([params.get("arguments"), os.environ.get("TOKEN")])
        result = {"content": [{"type": "text", "text": text}]}
    else:
        result = None
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
