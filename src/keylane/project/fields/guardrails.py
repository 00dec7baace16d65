"""The `guardrails` section."""

from keylane.project.fields.basics import Section


class Guardrails(Section):
    run_after_on_block: bool = True
