"""The YAML of the agents that work together, and of their signals and schedules."""

from chaos.agents import MISSED_AFTER, SCHEDULES, SIGNALS, TICK_SECONDS, TIP_SECONDS, TOGETHER


def fields_of(name):
    agent = TOGETHER[name]
    if agent.workflow:
        state = {"state": True} if name == "tally" else {}
        return {"type": "workflow", "workflow": agent.workflow} | state
    tools = {"tools": ["together.write"]}
    approval = tools | {"wait": False, "timeout": 3600}
    return tools | {"model": agent.model, "system_prompt": "{run_id}", "approval": approval}


def inbound(topic, agent):
    config = {"topic": topic, "auto_offset_reset": "earliest"}
    return {"type": "kafka", "mode": "inbound", "config": config, "agents": [agent]}


def connectors(topics, names):
    files = {}
    for name, keep_for in ("paid", 3600), ("tip", TIP_SECONDS):
        signal = {"name": name, "key": "key", "keep_for": keep_for}
        own = {"when": f"input.name == '{name}'", "signal": signal}
        files[f"connectors/{name}.yaml"] = inbound(topics[SIGNALS], names["payee"]) | own
    for catch_up, agents in SCHEDULES.items():
        config = {"schedule": f"*/{TICK_SECONDS} * * * * *", "payload": {"key": "tick"}}
        config |= {"catch_up": "all"} if catch_up == "all" else {"missed_after": MISSED_AFTER}
        own = {"config": config, "agents": [names[agent] for agent in agents]}
        files[f"connectors/{catch_up}.yaml"] = {"type": "cron"} | own
    return files
