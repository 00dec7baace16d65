"""Real models under llama.cpp. `make test-model` runs this; `make test` does not collect it."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from support.chats import PLAIN_TEXT, Chats
from support.waiting import wait_until

from keylane.local.ports import free_port
from keylane.local.process import ChildProcess

SERVER = Path(__file__).parents[3] / "examples/local_model.py"
NOTE = "The shop opens at nine, closes at six, repairs bicycles and sells helmets and lamps. "
ORDERS = '''
    from keylane import tool

    @tool(read_only=True)
    def order_status(order_id: str) -> dict:
        """Look up where an order is."""
        return {"city": {"A-1042": "Bergen", "B-77": "Porto"}[order_id]}
'''


@contextmanager
def served(size):
    port = str(free_port())
    command = [sys.executable, SERVER, "--port", port, "--context", "768", "--threads", "1"]
    server = ChildProcess([*command, "--size", size], stderr=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def healthy():
        assert server.process.poll() is None, f"The server ended. Run {SERVER} to see why."
        try:
            return direct.open(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    try:
        wait_until(healthy, what="llama.cpp", timeout=900)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.process.kill()
        server.process.wait()


def requests(run):
    return [step for step in run["steps"] if step["kind"] in ("model", "summary")]


def say(chats, chat, text):
    run = chats.ask("chat", chat=chat, text=text)
    wait_until(lambda: run.show()["ended_at"], what="the run's end", timeout=600)
    result, shown = run.result(), run.show()
    print(f"\n{chat}> {text[:70]}\n{result['output']!r} {result['token_usage']}")
    asked = requests(shown)
    for step in asked if len(asked) > 1 else ():
        print(f"  {step['kind']}: {step['output']}")
    assert result["status"] == "completed", result["error"]
    return result["output"], shown


def test_a_conversation_outlives_a_restart_and_an_overflow(services, tmp_path):
    with served("135M") as model_url, Chats(services, tmp_path) as chats:
        chats.env |= {"KEYLANE_PROVIDER_LOCAL_BASE_URL": model_url, "KEYLANE_LEASE_SECONDS": "10"}
        chats.llm(
            "chat",
            model="local/smollm2",
            system_prompt="You are a helpful assistant. Answer in one short sentence.",
            temperature=0,
            session={"key": "input.chat"},
            context_compression={"keep_recent_messages": 1},
            retry_options={"attempt_timeout": 500},
        )
        chats.write({"middleware/chat.py": PLAIN_TEXT})
        node = chats.start()
        say(chats, "a", "Hello! My dog is called Biscuit.")
        node.kill()
        chats.start()
        assert "Biscuit" in say(chats, "a", "What is my dog called?")[0]
        assert "Biscuit" not in say(chats, "b", "What is my dog called?")[0]

        for _ in range(6):
            reply, run = say(chats, "a", f"{NOTE * 12}When does the shop open?")
            if len(asked := requests(run)) > 1:
                break
        overflow, *summaries, answer = asked
        assert "exceeds the available context size" in overflow["output"]["error"]
        assert {step["kind"] for step in summaries} == {"summary"}
        assert answer["output"]["message"]["text"] == reply
        assert chats.stored("chat", "a")[0] == "Hello! My dog is called Biscuit."


def test_the_model_calls_a_tool_and_answers_from_its_result(services, tmp_path):
    with served("1.7B") as model_url, Chats(services, tmp_path) as chats:
        chats.env |= {"KEYLANE_PROVIDER_LOCAL_BASE_URL": model_url}
        chats.llm(
            "chat",
            model="local/smollm2",
            system_prompt="You help a shop's customers.",
            tools=["orders.order_status"],
            temperature=0,
            max_tokens=80,
            max_iterations=3,
            retry_options={"attempt_timeout": 500},
        )
        chats.write({"middleware/chat.py": PLAIN_TEXT, "tools/orders.py": ORDERS})
        chats.start()
        reply, run = say(chats, "a", "Where is my order A-1042?")
        assert "Bergen" in reply
        [call] = [step for step in run["steps"] if step["kind"] == "tool"]
        assert (call["input"], call["output"]) == ({"order_id": "A-1042"}, {"city": "Bergen"})
        used = run["token_usage"]["by_model"]["local/smollm2"]
        assert (used["requests"], used["cost"]) == (2, None)
        assert 0 < used["cached_tokens"] < used["input_tokens"]
