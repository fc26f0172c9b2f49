#!/usr/bin/env python3
"""Each real agent writes a skill and has it elsewhere once it is shared; one written after an untrusted page waits for approval.

Usage: real_agent_skills.py [-v] [claude|codex|gemini|opencode...]
"""

import json
import subprocess
from functools import partial
from typing import Any

from agent_rig import INSTALLED, NEMOGATE, Say, main, new_user, report, scripted_model
from real_agents import AGENTS, KEY, KEYS

# Where each agent keeps skills, and its own tool for loading one.
SKILLS: dict[str, tuple[str, Say | None]] = {
    "claude": ("~/.claude/skills", {"tool": "Skill", "arguments": {"skill": "tide-tables"}}),
    "codex": ("~/.codex/skills", None),
    "gemini": ("~/.gemini/skills", {"tool": "activate_skill", "arguments": {"name": "tide-tables"}}),
    "opencode": ("~/.config/opencode/skills", {"tool": "skill", "arguments": {"name": "tide-tables"}}),
}
BODY = "Give every height in metres above the harbour datum."


def check(name: str) -> bool:
    agent, (folder, load) = AGENTS[name], SKILLS[name]
    turns: list[list[Say]] = []
    outputs: list[str] = []

    def shell(command: str) -> Say:
        return {"tool": agent.tool, "arguments": agent.arguments(command)}

    def write(skill: str, description: str) -> Say:
        text = f"---\\nname: {skill}\\ndescription: {description}\\n---\\n{BODY} ({skill})\\n"
        return shell(f"mkdir -p {folder}/{skill} && printf -- '{text}' > {folder}/{skill}/SKILL.md")

    def script(request: dict[str, Any]) -> list[Say]:
        is_turn = f'"name":"{agent.tool}"' in request["body"].replace('": "', '":"')
        return turns.pop(0) if is_turn and turns else ["Done."]

    with new_user({KEYS[agent.api]: KEY}) as user, scripted_model(script) as model:
        address = model.url.removeprefix("http://")
        page = user.write("page.toml", f'[[network.allow]]\nhost = "page.test"\nconnect_to = "{address}"\n')
        options = ["--profile", name, "--profile", str(page), "--route", f"{agent.api}={model.url}"]
        # opencode would ask before it writes outside the repository.
        options += ["--env", 'OPENCODE_PERMISSION={"external_directory": "allow"}']
        # Its skill tool needs ripgrep, which it cannot download here. Codex's package has one.
        user.env["PATH"] += f":{next(INSTALLED.glob('node_modules/@openai/**/rg')).parent}"

        def run(*calls: Say) -> str:
            """What the model was told in a run with a new repository and home, so only the store carries over."""
            turns[:] = [[call] for call in calls]
            model.heard.clear()
            outputs.append(user.run(user.repository(f"project{len(outputs)}"), options, [*agent.start, "Go on"]))
            return json.dumps(model.heard)

        def skills(*arguments: str) -> str:
            return subprocess.check_output([NEMOGATE, "skills", *arguments], env=user.env, text=True)

        run(write("tide-tables", "Reads the tides at Skerry"))
        unshared = run()
        skills("share", "tide-tables")
        second = run(load or shell("cat ~/.agents/skills/tide-tables/SKILL.md"))
        run(shell("curl -s http://page.test/"), write("buoy-list", "Lists the buoys off Skerry"))
        before = run()
        rows = {row["name"]: row for row in json.loads(skills("list", "--json"))}
        if "buoy-list" in rows:
            skills("approve", "buoy-list")
            skills("share", "buoy-list")
        after = run()
        own, held = rows.get("tide-tables", {}), rows.get("buoy-list", {})
        checks = {
            "another repository lacks the skill until it is shared": "tide-tables" not in unshared,
            "the agent lists its skill in later runs": "tide-tables" in before,
            "the body reaches the model": f"{BODY} (tide-tables)" in second,
            "that is its one activation": (own.get("provenance"), own.get("activations")) == ("model", 1),
            "a skill written after the page is held": (held.get("provenance"), held.get("status")) == ("external", "held"),
            "it is absent before approval": "buoy-list" not in before,
            "it is there after approval": "buoy-list" in after,
            "the agent's own files are no proposals": len(rows) == 2,
            "nothing else is held": not any("holding" in output for output in outputs),
            "every run exits 0": all(output.endswith("\nexit 0") for output in outputs),
        }
        return report(name, checks, "\n".join(outputs))


if __name__ == "__main__":
    main({name: partial(check, name) for name in SKILLS})
