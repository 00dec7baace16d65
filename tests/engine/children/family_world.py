"""The family project on real services, and how a test looks at its runs."""

from engine.children.family_project import files, writes
from support.waiting import wait_until
from support.world import Sent, World

from keylane.operations import control, waits
from keylane.operations.agents import set_paused


class FamilyWorld(World):
    def __init__(self, services, folder, env=None):
        super().__init__(services, folder, env)
        self.write(files())

    def run(self, run_id):
        return Sent(self, run_id, {"key": run_id})

    def children(self, parent, count):
        """In the order in which it asked, once it has asked for so many."""
        query = "select holder from children where parent = %s order by run_id"

        def found():
            rows = self.db.execute(query, [parent.run_id]).fetchall()
            return len(rows) >= count and [self.run(holder) for (holder,) in rows]

        return wait_until(found, what=f"{count} children")

    def held(self, name):
        wait_until((self.world / f"{name}.held").exists, what=f"the call {name}")

    def open(self, name):
        (self.world / name).touch()

    def signal(self, run, name, wait=True):
        if wait:
            run.show()
        waits.signal(self.db, self.artifacts, run.run_id, name, b"1", "test")

    def cancel(self, run, force=False):
        return control.cancel(self.db, run.run_id, "test", force)

    def retry(self, run):
        return self.run(control.retry(self.db, run.run_id, "test").run_id)

    def pause(self, agent, paused=True):
        set_paused(self.db, agent, paused, "test")

    def writes(self, prefix):
        return [name for name in writes(self.world) if name.startswith(prefix)]
