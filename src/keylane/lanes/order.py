"""The order of a lane's open runs.

They form a linked list, so that a command costs the same whatever the lane's length
and wherever runs have left it. The first is in the lane's row; each other has a small row of its
own. The last one's `after` is the seq that the next run will get, so joining rewrites no neighbour.
"""

from keylane.lanes.rows import Lane, LaneTable, Queued, queued_key


def append(rows: LaneTable, name: str, lane: Lane, run_id: str) -> None:
    seq = lane.next_seq
    rows.put(queued_key(name, seq), Queued(1, run_id, before=lane.last, after=seq + 1))
    lane.last, lane.next_seq = seq, seq + 1


def skip_seq(rows: LaneTable, name: str, lane: Lane) -> None:
    lane.next_seq += 1
    _point_forward(rows, name, lane, lane.last, lane.next_seq)


def unlink(rows: LaneTable, name: str, lane: Lane, seq: int) -> None:
    leaving = _queued(rows, name, seq)
    rows.delete(queued_key(name, seq))
    _point_forward(rows, name, lane, leaving.before, leaving.after)
    if seq == lane.last:
        lane.last = leaving.before
    else:
        follower = _queued(rows, name, leaving.after)
        follower.before = leaving.before
        rows.put(queued_key(name, leaving.after), follower)


def advance(rows: LaneTable, name: str, lane: Lane) -> None:
    """The first run leaves, and the one behind it takes its place."""
    successor = _queued(rows, name, lane.after)
    rows.delete(queued_key(name, lane.after))
    lane.seq, lane.run_id, lane.after = lane.after, successor.run_id, successor.after
    lane.active = None


def _point_forward(rows: LaneTable, name: str, lane: Lane, seq: int, after: int) -> None:
    if seq == lane.seq:
        lane.after = after
    else:
        queued = _queued(rows, name, seq)
        queued.after = after
        rows.put(queued_key(name, seq), queued)


def _queued(rows: LaneTable, name: str, seq: int) -> Queued:
    row = rows.get(queued_key(name, seq))
    assert isinstance(row, Queued), f"lane {name} has lost its run at {seq}"
    return row
