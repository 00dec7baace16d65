"""The process that runs one of the project's codecs, from the inside."""

from keylane.formats import custom_call
from keylane.formats.codec import BadRecord, Unavailable
from keylane.processes.parent import Parent
from keylane.project.code import ProjectCode
from keylane.project.problems import LoadError, Place
from keylane.project.sources import CODECS
from keylane.scrubbing import declare


def main() -> None:
    Parent().serve(_serve)


def _serve(parent: Parent) -> None:
    _, verb, reference, sources, secrets = parent.expect("start")
    declare(secrets)
    code = ProjectCode(parent.launch.directory, sources)
    try:
        code.function(CODECS, reference)
    except LoadError as error:
        parent.send_now("started", str(error.problem(Place(CODECS))))
        return
    parent.send_now("started", None)
    call = getattr(custom_call, verb)
    while True:
        # Each answer is sent before the next call, so a crash shows which record it came from.
        for value, headers in parent.expect("call")[1]:
            try:
                parent.send_now("answer", call(code, reference, value, headers))
            except BadRecord as fault:
                parent.send_now("answer", fault)
            except Unavailable as outage:
                parent.send_now("answer", outage)
                break
