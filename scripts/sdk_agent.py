"""The smallest agent that one would write on a provider's SDK. It knows nothing of nemogate.

Usage: sdk_agent.py anthropic|chat|responses stream|whole PROMPT
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
HISTORY = Path("history.json")


def shell(arguments: dict[str, str]) -> str:
    return subprocess.run(arguments["command"], shell=True, capture_output=True, text=True, check=False).stdout


def anthropic(history: list[Any], stream: bool) -> bool:
    api = importlib.import_module("anthropic").Anthropic().messages
    request = {
        "model": "m",
        "max_tokens": 99,
        "messages": history,
        "tools": [{"name": "shell", "input_schema": SCHEMA}],
    }
    if stream:
        with api.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = api.create(**request)
    history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": shell(call.input)} for call in calls]
    history.extend([{"role": "user", "content": results}] if results else [])
    return bool(results)


def chat(history: list[Any], stream: bool) -> bool:
    api = importlib.import_module("openai").OpenAI().chat.completions
    tool = {"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}
    request = {"model": "m", "messages": history, "tools": [tool]}
    if stream:
        with api.stream(**request) as events:
            reply = events.get_final_completion().choices[0].message
    else:
        reply = api.create(**request).choices[0].message
    history.append(reply.to_dict())
    for call in reply.tool_calls or []:
        history.append({"role": "tool", "tool_call_id": call.id, "content": shell(json.loads(call.function.arguments))})
    return bool(reply.tool_calls)


def responses(history: list[Any], stream: bool) -> bool:
    api = importlib.import_module("openai").OpenAI().responses
    request = {"model": "m", "input": history, "tools": [{"type": "function", "name": "shell", "parameters": SCHEMA}]}
    if stream:
        with api.stream(**request) as events:
            reply = events.get_final_response()
    else:
        reply = api.create(**request)
    history.extend(item.to_dict() for item in reply.output)
    calls = [item for item in reply.output if item.type == "function_call"]
    for call in calls:
        output = shell(json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    return bool(calls)


if __name__ == "__main__":
    step = {"anthropic": anthropic, "chat": chat, "responses": responses}[sys.argv[1]]
    messages = json.loads(HISTORY.read_text()) if HISTORY.exists() else []
    messages.append({"role": "user", "content": sys.argv[3]})
    while step(messages, sys.argv[2] == "stream"):
        pass
    HISTORY.write_text(json.dumps(messages))
    print(messages[-1])
