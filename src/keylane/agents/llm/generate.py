"""`run.generate`: one question to the agent's model, with no tools and no session."""

from keylane.agents.llm.model_call import ModelCall
from keylane.agents.llm.prompts import Instructions
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal.conversation.replies import ModelAnswer
from keylane.journal.values import digest, encode
from keylane.messages.conversations import Message, Request


async def generate(steps: Steps, prompt: str) -> str:
    spec = steps.agent.spec
    if not (isinstance(prompt, str) and prompt.strip()):
        raise TypeError("run.generate takes the prompt, as text that is not empty")
    if not spec.model:
        raise StepFailed(f"run.generate needs a model: add `model` to the agent {spec.name}")
    if steps.replay.state:
        steps.replay.state.sync()
    instructions = Instructions(steps, None)

    async def compose(step: Step, retrying: bool) -> Request:
        system = await instructions.text(step, retrying)
        return Request(
            system,
            [Message("user", steps.headers.removed(prompt))],
            temperature=spec.temperature,
            reasoning_effort=spec.effort,
            max_tokens=spec.max_tokens,
        )

    def accept(_: Request, answer: ModelAnswer) -> str:
        """The text alone, so that the same answer to the same prompt is no new progress."""
        if answer.message.calls:
            raise StepFailed(f"{answer.model} called a tool, but run.generate offers none")
        return answer.message.text

    request = digest(encode(prompt, "the prompt"))
    return str(await ModelCall(steps, compose, accept).make("generate", request))
