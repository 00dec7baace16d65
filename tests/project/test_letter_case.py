"""Enumerated values in YAML ignore letter case, and nothing else does."""

import re

FILES = {
    "agents/aa.yaml": """
        name: aa
        description: Queue
        type: <llm>
        model: x/Y
        reasoning_effort: <high>
        on_deploy: <replay>
        isolation: <process>
        concurrency: {key: Drop, on_conflict: <coalesce>}
        approval: {on_rejection: <continue>}
        guardrails:
          input:
            - {type: <pii>, mode: <redact>, config: {entities: <email>, provider: <default>}}
            - {type: <prompt_injection>, config: {sensitivity: <low>}}
          output:
            - {type: <moderation>, config: {categories: [<hate>, <self_harm>]}}
    """,
    "connectors/in.yaml": """
        type: <kafka>
        mode: <inbound>
        config: {topic: Latest, auto_offset_reset: <earliest>}
        agents: [aa]
        format: <text>
        key_format: <json>
    """,
    "connectors/out.yaml": """
        mode: <outbound>
        config: {topic: out}
        agents: [aa]
        statuses: [<completed>, <failed>]
    """,
}


def test_enumerated_values_ignore_letter_case(load):
    def specs(case):
        spelled = {
            name: re.sub(r"<(\w+)>", lambda found: case(found[1]), text)
            for name, text in FILES.items()
        }
        project = load(spelled)
        return [project.agents["aa"].spec, *(each.spec for each in project.connectors)]

    agent, inbound, _ = plain = specs(str.lower)
    assert specs(str.upper) == specs(str.title) == plain
    assert (agent.description, agent.model, agent.concurrency.key) == ("Queue", "x/Y", "Drop")
    assert inbound.config.topic == "Latest"


def test_a_value_that_is_not_among_them_is_quoted_as_typed(problems):
    [problem] = problems({"agents/aa.yaml": "name: aa\ndescription: d\ntype: Tools"})
    assert problem.endswith("(got 'Tools')")
