"""The commands in the order saga's README, on real services."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.system import environ
from support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/order_saga"


def test_the_readme_does_what_it_says(system):
    def own(text):
        return re.sub(r"shop\.(orders|payments)", rf"\1-{system.environment}", text)

    def shell(commands):
        env = environ(system.env)
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        command = ["sh", "-ec", own(commands)]
        return subprocess.check_output(command, cwd=system.directory, env=env, text=True)

    shutil.copytree(EXAMPLE, system.directory, dirs_exist_ok=True)
    for path in system.directory.glob("connectors/*.yaml"):
        path.write_text(own(path.read_text()))
    _, send, look, compare = re.findall(
        r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S
    )
    for topic in ("orders", "payments"):
        system.topic(topic)
    system.start()

    shell(send)
    ended = sorted((result["agent_name"], result["status"]) for result in system.results(4))
    assert ended == [("order", "completed"), *[("stock", "completed")] * 3]
    assert len([*system.directory.glob("parcels/*.json")]) == 1
    assert re.search(r"free\W+3", shell(look))
    assert "P-2" in shell(compare)
    wait_until(lambda: "false_success" in str(system.verdicts()), what="the night's verdict")
