"""The renames that an environment's database remembers."""

import structlog

from keylane.journal.changes import as_text
from keylane.project.model import Project
from keylane.project.renames import Names, successors
from keylane.store.database import Database
from keylane.store.sql import SQL

log = structlog.get_logger()


def read_names(db: Database) -> Names:
    return Names(dict(db.execute(SQL["read_renames"]).fetchall()))


def record_renames(db: Database, project: Project) -> Names:
    """Before a worker takes its lease. Raises `UsageError` if two agents would become one."""
    before, renames = read_names(db), successors(project.agents)
    deployed = [agents for (agents,) in db.execute(SQL["deployed_names"])] if renames else []
    names = before.after(project, deployed)
    if changed := dict(names.originals.items() - before.originals.items()):
        db.execute(SQL["record_renames"], {"originals": as_text(changed)})
        known = set(before.originals).union(*deployed)
        for name in project.agents.keys() & changed.keys():
            earlier = list(project.agents[name].spec.renamed_from)
            if deployed and known.isdisjoint(earlier):
                event = "renamed_from names no agent that was deployed here"
                log.warning(event, agent=name, renamed_from=earlier)
    return names


def note_renames(db: Database, originals: dict[str, str]) -> None:
    """Those that a router has followed."""
    db.execute(SQL["note_renames"], {"originals": as_text(originals)})


def record_deployed_renames(db: Database, project: Project) -> None:
    """For the list of deployments, once this one is in it."""
    if renames := successors(project.agents):
        values = {"deployment": project.deployment, "renames": as_text(renames)}
        db.execute(SQL["record_deployed_renames"], values)
