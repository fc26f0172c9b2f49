"""An agent with one tool, Bash, in any API. Its arguments are the API's path, and "stream" or "held"."""

import json
import subprocess
import sys
import urllib.request
from typing import Any

PATH = sys.argv[1]
STREAMS = "stream" in sys.argv
SERVER_HOLDS_HISTORY = "held" in sys.argv


def ask(request: dict[str, Any]) -> list[Any]:
    body = json.dumps({**request, "stream": STREAMS}).encode()
    reply = urllib.request.urlopen(f"http://inference.local{PATH}", body).read().decode()
    lines = [line[6:] for line in reply.splitlines() if line.startswith("data: {")] if STREAMS else [reply]
    return [json.loads(line) for line in lines]


def use(name: str, arguments: dict[str, str]) -> str:
    if name != "Bash":
        return "there is no such tool"
    return subprocess.run(arguments["command"], shell=True, capture_output=True, text=True, check=False).stdout


def messages(request: dict[str, Any]) -> bool:
    events = ask(request)
    blocks = events[0].get("content") or [e["content_block"] for e in events if "content_block" in e]
    if blocks[0]["type"] != "tool_use":
        return False
    pieces = "".join(e.get("delta", {}).get("partial_json", "") for e in events)
    call = {**blocks[0], "input": json.loads(pieces)} if STREAMS else blocks[0]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": use(call["name"], call["input"])}
    request.setdefault("messages", []).append({"role": "assistant", "content": [call]})
    request["messages"].append({"role": "user", "content": [result]})
    return True


def chat(request: dict[str, Any]) -> bool:
    deltas = [e["choices"][0]["delta" if STREAMS else "message"] for e in ask(request)]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls") or []]
    if not pieces:
        return False
    call = pieces[0]
    call["function"]["arguments"] = "".join(piece["function"]["arguments"] for piece in pieces)
    output = use(call["function"]["name"], json.loads(call["function"]["arguments"]))
    request.setdefault("messages", []).append({"role": "assistant", "tool_calls": [call]})
    request["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return True


def responses(request: dict[str, Any]) -> bool:
    last = ask(request)[-1]
    response = last.get("response", last)
    call = response["output"][0]
    if call["type"] != "function_call":
        return False
    output = use(call["name"], json.loads(call["arguments"]))
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
    if SERVER_HOLDS_HISTORY:
        request.update(previous_response_id=response["id"], input=[result])
    else:
        request.setdefault("input", []).extend([call, result])
    return True


def gemini(request: dict[str, Any]) -> bool:
    content = ask(request)[0]["candidates"][0]["content"]
    call = content["parts"][0].get("functionCall")
    if not call:
        return False
    result = {"name": call["name"], "response": {"output": use(call["name"], call["args"])}}
    request.setdefault("contents", []).extend([content, {"role": "user", "parts": [{"functionResponse": result}]}])
    return True


step = {"/v1/messages": messages, "/v1/chat/completions": chat, "/v1/responses": responses}.get(PATH, gemini)
conversation: dict[str, Any] = {}
while step(conversation):
    pass
