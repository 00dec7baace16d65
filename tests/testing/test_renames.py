"""A sandbox follows `renamed_from` through `deploy`, as an environment does."""

from support.system import write_files

from keylane.testing import Sandbox

FLOW = """
    async def flow(run, payload):
        await run.call(echo, str(run.uuid()))
        return await run.signal("go")

    def echo(value: str):
        return value
"""


def project(folder, suffix, renamed):
    agents = {
        "member": "type: workflow\nworkflow: main.flow",
        "both": f"type: sequential\nagents: [member{suffix}]",
        "chat": "model: any/model\nsession: true",
    }
    files = {"workflows/main.py": FLOW}
    for name, fields in agents.items():
        earlier = f"renamed_from: {name}" if renamed else ""
        files[f"agents/{name}.yaml"] = f"name: {name}{suffix}\ndescription: x\n{fields}\n{earlier}"
        files[f"middleware/{name}{suffix}.py"] = "def before(content):\n    return content\n"
    write_files(folder / f"project{suffix}", files)
    return folder / f"project{suffix}"


def test_a_sequence_its_member_and_a_session_carry_over_and_back(tmp_path):
    old, new = project(tmp_path, "", renamed=False), project(tmp_path, "-2", renamed=True)
    box = Sandbox(old, model=lambda messages: str(len(messages)))
    run = box.run("both")
    assert box.run("chat").output == "1"

    box.deploy(new)
    assert run.signal("go", "forward").output == "forward"
    assert box.run("chat-2").output == "3"
    run = box.run("both-2")

    box.deploy(old)
    assert run.signal("go", "back").output == "back"
    assert box.run("chat").output == "5"
